#include "proto/proto.h"
#include "solder/ir/io.h"

namespace solder {
namespace {

template <class Message>
std::string entry_in(const std::string& carried, std::string_view key) {
  const auto message = proto::parsed<Message>(carried);
  for (const auto& entry : message.metadata_props()) {
    if (entry.key() == key) return entry.value();
  }
  return "";
}

}  // namespace

std::string metadata_of(const Value& value, std::string_view key) {
  const std::string entry = entry_in<onnx::ValueInfoProto>(value.carried().value_info, key);
  return entry.empty() ? entry_in<onnx::TensorProto>(value.carried().tensor, key) : entry;
}

std::string metadata_of(const Node& node, std::string_view key) {
  return entry_in<onnx::NodeProto>(node.spec().carried, key);
}

}  // namespace solder
