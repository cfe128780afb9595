#include "solder/ir/io.h"

#include <onnx/common/version.h>

#include <algorithm>
#include <cctype>
#include <fstream>

#include "proto/proto.h"
#include "solder/ir/file.h"

namespace solder {
namespace fs = std::filesystem;
namespace {

constexpr size_t kLargestProto = INT32_MAX;

bool is_text(const fs::path& path) {
  std::string extension = path.extension().string();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return std::tolower(c); });
  return extension == ".onnxtxt";
}

/// A binary model streams in, so that its bytes are never in memory twice.
onnx::ModelProto parse_file(const fs::path& path, std::ifstream& file) {
  if (file.peek() == EOF) fail("the file is empty");
  if (is_text(path)) return proto::parse_text(std::string(std::istreambuf_iterator(file), {}));
  onnx::ModelProto model;
  if (!model.ParseFromIstream(&file)) fail("it is not an ONNX model, or it is truncated");
  return model;
}

}  // namespace

Graph load_model(const fs::path& path, const Registry& registry) {
  std::ifstream file(path, std::ios::binary);
  if (!file || (file.peek(), file.bad()))
    fail("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  try {
    onnx::ModelProto model = parse_file(path, file);
    const proto::ExternalData data =
        model.has_graph()
            ? proto::open_external_data(model,
                                        [&](const fs::path& location) {
                                          return MappedFile::open(path.parent_path() / location);
                                        })
            : proto::ExternalData();
    Graph graph = proto::import_model(std::move(model), registry, data.mapped);
    graph.header().external_data = data.is_used;
    return graph;
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

Graph parse_model(std::string_view text, const Registry& registry) {
  return proto::import_model(proto::parse_text(text), registry);
}

Graph deserialize_model(std::string_view bytes, std::string_view weights,
                        const Registry& registry) {
  if (bytes.empty()) fail("the model's buffer is empty");
  onnx::ModelProto model;
  if (bytes.size() > kLargestProto || !model.ParseFromString(bytes))
    fail("the buffer is not an ONNX model, or it is truncated");
  int files = 0;
  const auto open = [&](const fs::path& location) {
    if (weights.empty()) fail("'{}': no buffer of weights was given", location.string());
    if (++files > 1)
      fail("'{}': one buffer of weights cannot stand for several files", location.string());
    return MappedFile::copy_of(weights);
  };
  const proto::ExternalData data =
      model.has_graph() ? proto::open_external_data(model, open) : proto::ExternalData();
  if (!weights.empty() && !data.is_used)
    fail("weights were given apart, but the model has no external data");
  return proto::import_model(std::move(model), registry, data.mapped);
}

Graph with_input_sizes(const Graph& graph, const std::map<std::string, Ints, std::less<>>& sizes) {
  proto::Detached weights;
  onnx::ModelProto model = proto::export_model(graph, &weights);
  onnx::GraphProto& main = *model.mutable_graph();
  for (const auto& [name, chosen] : sizes) {
    const auto input = std::ranges::find(*main.mutable_input(), name, &onnx::ValueInfoProto::name);
    if (input == main.mutable_input()->end()) {
      std::vector<std::string> names;
      for (const auto& declared : main.input()) names.push_back(declared.name());
      fail("the model has no input '{}'; it takes {}", name, join(names));
    }
    const Type type = proto::read_type(input->type());
    if (type.shape && type.rank() != std::ssize(chosen))
      fail("input '{}' is {}, but was given sizes {}", name, type, list_text(chosen));
    auto& shape = *input->mutable_type()->mutable_tensor_type()->mutable_shape();
    for (int axis = 0; axis < std::ssize(chosen); ++axis) {
      auto& dim = type.shape ? *shape.mutable_dim(axis) : *shape.add_dim();
      if (chosen[axis] < -1) fail("size {} of input '{}' is negative", chosen[axis], name);
      if (chosen[axis] >= 0) dim.set_dim_value(chosen[axis]);
      if (chosen[axis] < 0 && dim.has_dim_value()) dim.clear_dim_value();
    }
  }
  main.clear_value_info();
  for (auto& output : *main.mutable_output()) {
    if (!output.type().tensor_type().has_shape()) continue;
    for (auto& dim : *output.mutable_type()->mutable_tensor_type()->mutable_shape()->mutable_dim())
      dim.Clear();
  }
  return proto::import_model(std::move(model), graph.registry(), weights);
}

std::string serialize_model(const Graph& graph) {
  proto::Detached weights;
  std::string bytes;
  onnx::ModelProto model = proto::export_model(graph, &weights);
  proto::write_embedded(std::move(model), weights, [&](std::string_view part) {
    if (bytes.size() + part.size() > kLargestProto)
      fail("the model exceeds 2 GB, so it can only be saved to a file");
    bytes += part;
  });
  return bytes;
}

void save_model(const Graph& graph, const fs::path& path) {
  if (is_text(path)) return write_file(path, print_model(graph));
  proto::Detached weights;
  onnx::ModelProto model = proto::export_model(graph, &weights);
  constexpr size_t kFraming = 16;
  size_t bytes = model.ByteSizeLong();
  for (const auto& [name, tensor] : weights) bytes += tensor.byte_size() + kFraming;

  PendingFile file(path);
  std::optional<PendingFile> data;
  if (graph.header().external_data || bytes > kLargestProto) {
    const fs::path data_path = path.string() + ".data";
    proto::write_external_data(
        model, std::exchange(weights, {}), data_path.filename(),
        [&](std::string_view part) { (data ? *data : data.emplace(data_path)).write(part); });
  }
  if (model.ByteSizeLong() > kLargestProto)
    fail("cannot write {}: even without its weights it exceeds 2 GB", path.string());
  proto::write_embedded(std::move(model), weights,
                        [&](std::string_view part) { file.write(part); });
  if (data) data->commit();
  file.commit();
}

std::string print_model(const Graph& graph) {
  return proto::print_text(proto::export_model(graph));
}

std::pair<std::string, Tensor> load_tensor(const fs::path& path) {
  onnx::TensorProto tensor;
  if (!tensor.ParseFromString(read_file(path)) || !tensor.has_data_type()) {
    fail("{}: it is not an ONNX tensor, or it is truncated", path.string());
  }
  try {
    std::string name = tensor.name();
    return {std::move(name), proto::take_tensor(tensor)};
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

std::string serialize_tensor(const std::string& name, const Tensor& tensor) {
  onnx::TensorProto written;
  written.set_name(name);
  proto::put_tensor(tensor, written);
  if (written.ByteSizeLong() > kLargestProto)
    fail("tensor '{}' exceeds 2 GB; write .npz instead", name);
  return written.SerializeAsString();
}

std::string onnx_version() { return onnx::LAST_RELEASE_VERSION; }

}  // namespace solder
