#include "solder/ir/io.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <onnx/common/version.h>

#include <algorithm>
#include <fstream>

#include "files.h"
#include "solder/ir/file.h"
#include "solder/ir/limits.h"
#include "solder/ir/text.h"

namespace solder {
namespace fs = std::filesystem;
namespace {

using proto::kLargestProto;
namespace streams = google::protobuf::io;

/// Returns whether a model that starts so is text.
bool check_head(std::string_view head) {
  refuse_lookalikes(head);
  if (head.starts_with("PK\x03\x04") || head.starts_with("\x93NUMPY"))
    fail("it is a zip archive or a NumPy file, not a model");
  // A binary model starts with byte 8, and UTF-16 with no mark is text that `parse_text` explains.
  return is_text(head) || head.starts_with(std::string_view("<\0", 2));
}

onnx::ModelProto parse_binary(streams::ZeroCopyInputStream& stream) {
  streams::CodedInputStream coded(&stream);
  // Deep enough that `check_nesting` is what refuses a model a little beyond its limit.
  coded.SetRecursionLimit(12 * limits::kSubgraphDepth);
  onnx::ModelProto model;
  if (!model.ParseFromCodedStream(&coded) || !coded.ConsumedEntireMessage())
    fail("it is not an ONNX model, or it is truncated or nested too deep");
  return model;
}

bool is_within(const fs::path& file, const fs::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

Graph load_once(const fs::path& path, const Registry& registry) {
  onnx::ModelProto model = proto::read_model(path);
  try {
    std::vector<std::string> files = {fs::absolute(path)};
    Graph graph =
        proto::import_with_data(std::move(model), registry, [&](const fs::path& location) {
          return MappedFile::open(files.emplace_back(proto::find_data_file(path, location)));
        });
    graph.header().external_data = files.size() > 1;
    graph.header().files = std::move(files);
    return graph;
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace

// A hub's cache links a model and its data from one folder into another. Any other link could
// make Solder copy a file that the model's author has no business reading.
fs::path proto::find_data_file(const fs::path& model, const fs::path& location) {
  std::error_code error;
  const fs::path folder = fs::canonical(fs::absolute(model, error).parent_path(), error);
  const fs::path real_folder = fs::canonical(model, error).parent_path();
  if (error) fail("{}: {}", location.string(), error.message());
  fs::path file = fs::canonical(folder / location, error);
  if (error) file = fs::canonical(real_folder / location, error);
  if (error)
    fail("{}: {}; it belongs beside the model", (folder / location).string(), error.message());
  if (!is_within(file, folder) && !is_within(file, real_folder))
    fail("{}: it links to {}, outside the model's folder", location.string(), file.string());
  return file;
}

// A binary model streams in, so that its bytes are never in memory twice.
onnx::ModelProto proto::read_model(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string head(kHeadBytes, '\0');
  if (!file || file.read(head.data(), std::ssize(head)).bad())
    fail("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  head.resize(file.gcount());
  try {
    if (head.empty()) fail("the file is empty");
    if (check_head(head)) return parse_text(head + std::string(std::istreambuf_iterator(file), {}));
    streams::ArrayInputStream first(head.data(), static_cast<int>(head.size()));
    streams::IstreamInputStream rest(&file);
    streams::ZeroCopyInputStream* const parts[] = {&first, &rest};
    streams::ConcatenatingInputStream whole(parts, 2);
    return parse_binary(whole);
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

onnx::ModelProto proto::parse_bytes(std::string_view bytes) {
  if (bytes.empty()) fail("the model's buffer is empty");
  if (bytes.size() > kLargestProto) fail("the model's buffer exceeds 2 GB");
  streams::ArrayInputStream stream(bytes.data(), static_cast<int>(bytes.size()));
  return check_head(bytes.substr(0, kHeadBytes)) ? parse_text(bytes) : parse_binary(stream);
}

Graph proto::import_with_data(onnx::ModelProto model, const Registry& registry,
                              const DataOpener& open, Detached weights) {
  if (model.has_graph()) weights.merge(open_external_data(model, open).mapped);
  return import_model(std::move(model), registry, weights);
}

// A model is replaced before its data is. So if it is still there, the data that was read is its
// own.
Graph load_model(const fs::path& path, const Registry& registry) {
  constexpr int kMostAttempts = 16;
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    const std::string edition = edition_of(path);
    try {
      Graph graph = load_once(path, registry);
      if (!graph.header().external_data || edition_of(path) == edition) return graph;
    } catch (const Error&) {
      if (edition_of(path) == edition) throw;
    }
  }
  fail("cannot read {}: it keeps changing", path.string());
}

Graph parse_model(std::string_view text, const Registry& registry) {
  return proto::import_model(proto::parse_text(text), registry);
}

Graph deserialize_model(std::string_view bytes, std::string_view weights,
                        const Registry& registry) {
  int files = 0;
  const auto open = [&](const fs::path& location) {
    if (weights.empty()) fail("'{}': no buffer of weights was given", location.string());
    if (++files > 1)
      fail("'{}': one buffer of weights cannot stand for several files", location.string());
    return MappedFile::copy_of(weights);
  };
  Graph graph = proto::import_with_data(proto::parse_bytes(bytes), registry, open);
  if (!weights.empty() && files == 0)
    fail("weights were given apart, but the model has no external data");
  return graph;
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

std::string print_model(const Graph& graph) {
  return proto::print_text(proto::export_model(graph));
}

std::pair<std::string, Tensor> load_tensor(const fs::path& path) {
  const std::string bytes = read_file(path);
  try {
    refuse_lookalikes(bytes);
    onnx::TensorProto tensor;
    if (!tensor.ParseFromString(bytes) || !tensor.has_data_type())
      fail("it is not an ONNX tensor, or it is truncated");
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
