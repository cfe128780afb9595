#include <algorithm>

#include "proto.h"
#include "solder/ir/io.h"

namespace solder {
namespace {

template <class Message>
std::string entry_in(const Message& message, std::string_view key) {
  for (const auto& entry : message.metadata_props()) {
    if (entry.key() == key) return entry.value();
  }
  return "";
}

template <class Message>
std::string with_entry(const std::string& carried, const std::string& key, std::string text) {
  auto message = proto::parsed<Message>(carried);
  auto& entries = *message.mutable_metadata_props();
  const auto found = std::ranges::find(entries, key, &onnx::StringStringEntryProto::key);
  onnx::StringStringEntryProto& entry = found == entries.end() ? *entries.Add() : *found;
  entry.set_key(key);
  entry.set_value(std::move(text));
  return message.SerializeAsString();
}

}  // namespace

std::string metadata_of(const Value& value, std::string_view key) {
  const auto& [info, tensor] = value.carried();
  const std::string entry = entry_in(proto::parsed<onnx::ValueInfoProto>(info), key);
  return entry.empty() ? entry_in(proto::parsed<onnx::TensorProto>(tensor), key) : entry;
}

std::string metadata_of(const Node& node, std::string_view key) {
  return entry_in(proto::parsed<onnx::NodeProto>(node.spec().carried), key);
}

std::string metadata_of(const Graph& graph, std::string_view key) {
  const auto model = proto::parsed<onnx::ModelProto>(graph.header().carried);
  const std::string entry = entry_in(model, key);
  return entry.empty() ? entry_in(model.graph(), key) : entry;
}

void set_metadata(Graph& graph, Value* value, const std::string& key, std::string text) {
  const auto& [info, tensor] = value->carried();
  graph.set_carried(value, {with_entry<onnx::ValueInfoProto>(info, key, std::move(text)), tensor});
}

void set_metadata(Graph& graph, const std::string& key, std::string text) {
  std::string& carried = graph.header().carried;
  carried = with_entry<onnx::ModelProto>(carried, key, std::move(text));
}

std::string producer_of(const Graph& graph) {
  return proto::parsed<onnx::ModelProto>(graph.header().carried).producer_name();
}

}  // namespace solder
