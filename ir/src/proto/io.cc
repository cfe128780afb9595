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
    const proto::ExternalData data = model.has_graph()
                                         ? proto::open_external_data(model, path.parent_path())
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
