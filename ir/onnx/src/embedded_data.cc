// Weights inside a model's file, written and found without the copies that Protobuf would make.
#include <google/protobuf/io/coded_stream.h>

#include "files.h"
#include "solder/ir/text.h"

namespace solder::proto {
namespace {

constexpr int kHoldsBytes = 2;  // The wire type of strings and messages.

/// The start of a protobuf field that holds `size` bytes.
std::string field_header(int number, size_t size) {
  std::string bytes(1, static_cast<char>(number << 3 | kHoldsBytes));
  for (; size >= 0x80; size >>= 7) bytes += static_cast<char>(size | 0x80);
  return bytes + static_cast<char>(size);
}

/// `message`, in which `change` gives each field of that number anew, from its contents. From
/// anything unusual on it stays as it is, for Protobuf to judge.
template <class Change>
std::string with_fields_changed(std::string_view message, int number, Change change) {
  google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(message.data()),
                                                static_cast<int>(message.size()));
  std::string changed;
  size_t copied = 0;
  while (true) {
    const size_t start = stream.CurrentPosition();
    const uint32_t tag = stream.ReadTag();
    uint64_t size = 0;
    const bool is_number = tag % 8 == 0;
    if (tag == 0 || (!is_number && tag % 8 != kHoldsBytes) || !stream.ReadVarint64(&size)) break;
    if (is_number) continue;
    const size_t first = stream.CurrentPosition();
    if (size > message.size() || !stream.Skip(static_cast<int>(size))) break;
    if (static_cast<int>(tag / 8) != number) continue;
    changed += message.substr(copied, start - copied);
    const std::string contents = change(message.substr(first, size));
    changed += field_header(number, contents.size()) + contents;
    copied = first + size;
  }
  return changed += message.substr(copied);
}

}  // namespace

Skimmed skim(std::string_view bytes) {
  // Shape inference may read a list of sizes up to this.
  constexpr size_t kLargestKept = 1 << 20;
  if (is_text(bytes.substr(0, kHeadBytes)) || bytes.size() > kLargestProto)
    return {parse_bytes(bytes)};
  std::map<int, std::string_view> weights;
  int index = 0;
  const auto skim_elements = [&](std::string_view elements) {
    if (elements.size() <= kLargestKept) return std::string(elements);
    weights[index] = elements;
    return std::string();
  };
  const auto skim_tensor = [&](std::string_view tensor) {
    std::string rest =
        with_fields_changed(tensor, onnx::TensorProto::kRawDataFieldNumber, skim_elements);
    ++index;
    return rest;
  };
  const auto skim_graph = [&](std::string_view graph) {
    return with_fields_changed(graph, onnx::GraphProto::kInitializerFieldNumber, skim_tensor);
  };
  onnx::ModelProto model =
      parse_bytes(with_fields_changed(bytes, onnx::ModelProto::kGraphFieldNumber, skim_graph));
  return {std::move(model), std::move(weights)};
}

void write_embedded(onnx::ModelProto model, const Detached& weights, const Sink& write) {
  using Tensor = onnx::TensorProto;
  google::protobuf::RepeatedPtrField<Tensor> initializers;
  initializers.Swap(model.mutable_graph()->mutable_initializer());
  std::vector<std::pair<std::string, std::string_view>> parts = {
      {model.graph().SerializeAsString(), {}}};
  size_t total = parts[0].first.size();
  for (const Tensor& tensor : initializers) {
    const auto found = weights.find(tensor.name());
    const std::string_view elements = found == weights.end() ? "" : found->second.bytes();
    std::string head = tensor.SerializeAsString();
    if (!elements.empty()) head += field_header(Tensor::kRawDataFieldNumber, elements.size());
    head.insert(
        0, field_header(onnx::GraphProto::kInitializerFieldNumber, head.size() + elements.size()));
    total += head.size() + elements.size();
    parts.emplace_back(std::move(head), elements);
  }
  model.clear_graph();
  write(model.SerializeAsString() + field_header(onnx::ModelProto::kGraphFieldNumber, total));
  for (const auto& [head, elements] : parts) {
    write(head);
    write(elements);
  }
}

}  // namespace solder::proto
