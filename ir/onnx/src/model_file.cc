#include "solder/ir/model_file.h"

#include <algorithm>

#include "files.h"
#include "solder/ir/io.h"

namespace solder {
namespace fs = std::filesystem;
namespace {

std::shared_ptr<PendingFile> in_memory(std::string_view bytes) {
  auto file = std::make_shared<PendingFile>();
  file->write(bytes);
  return file;
}

bool is_the_same(const Tensor& known, const onnx::TensorProto& layout, std::string_view bytes) {
  return static_cast<int>(known.dtype()) == layout.data_type() &&
         std::ranges::equal(known.sizes(), layout.dims()) && known.bytes() == bytes;
}

}  // namespace

bool are_saved_alike(const Graph& a, const Graph& b) {
  proto::Detached weights[2];
  return proto::export_model(a, &weights[0]).SerializeAsString() ==
             proto::export_model(b, &weights[1]).SerializeAsString() &&
         weights[0] == weights[1];
}

ModelFile::ModelFile(const fs::path& path) : name_(path) {
  if (std::error_code none; fs::is_fifo(path, none)) model_ = in_memory(read_file(path));
}

ModelFile::ModelFile(std::shared_ptr<PendingFile> model,
                     std::map<fs::path, std::shared_ptr<PendingFile>> data, Tensors written)
    : model_(std::move(model)), data_(std::move(data)), written_(std::move(written)) {}

ModelFile ModelFile::from_bytes(std::string_view bytes) { return {in_memory(bytes), {}, {}}; }

ModelFile ModelFile::from_graph(const Graph& graph) { return PendingModel(graph, {}).file(); }

std::optional<ModelFile> ModelFile::source_of(const Graph& graph) {
  const std::vector<std::string>& files = graph.header().files;
  if (files.empty() || edition_of(files[0]).empty()) return std::nullopt;
  try {
    const ModelFile file(files[0]);
    return are_saved_alike(graph, file.load(graph.registry())) ? std::optional(file) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

Graph ModelFile::load(const Registry& registry) const {
  if (!model_) return load_model(name_, registry);
  try {
    const MappedFile file = MappedFile::open(path());
    auto [model, elements] = proto::skim({file.bytes.get(), file.size});
    proto::Detached shared;
    for (const auto& [index, bytes] : elements) {
      onnx::TensorProto& tensor = *model.mutable_graph()->mutable_initializer(index);
      if (const auto known = written_.find(tensor.name());
          known != written_.end() && is_the_same(known->second, tensor, bytes)) {
        shared.insert(*known);
        tensor.clear_raw_data();
      } else {
        tensor.set_raw_data(bytes);
      }
      file.forget(bytes.data() - file.bytes.get(), bytes.size());
    }
    const auto open = [&](const fs::path& location) {
      return MappedFile::open(data_path(location));
    };
    return proto::import_with_data(std::move(model), registry, open, std::move(shared));
  } catch (const Error& error) {
    if (name_.empty()) throw;
    fail("{}: {}", name_.string(), error.what());
  }
}

// A name such as /dev/stdin means another file to another process.
fs::path ModelFile::path() const {
  std::error_code none;
  return model_ ? model_->readable_path() : fs::weakly_canonical(name_, none);
}

fs::path ModelFile::data_path(const fs::path& location) const {
  if (!model_) return proto::find_data_file(name_, location);
  const auto found = data_.find(location);
  if (found == data_.end()) fail("'{}': there is no such file beside it", location.string());
  return found->second->readable_path();
}

}  // namespace solder
