// Tensors, types and attributes, to and from their protos.
#include <cstring>
#include <ranges>
#include <sstream>

#include "proto.h"

namespace solder::proto {
namespace {

/// The one list of strings that an op with a definition has. It is held as one, with commas.
constexpr std::string_view kListOfWords = "activations";

/// The low `width` bytes of each number.
template <class Field>
std::string packed(const Field& numbers, size_t width) {
  std::string bytes(numbers.size() * width, '\0');
  for (int i = 0; i < numbers.size(); ++i) std::memcpy(&bytes[i * width], &numbers[i], width);
  return bytes;
}

std::string take_bytes(onnx::TensorProto& proto) {
  using P = onnx::TensorProto;
  if (proto.has_raw_data()) return std::move(*proto.mutable_raw_data());
  const size_t width = std::max(bits(to_dtype(proto.data_type())) / 8, 1);
  switch (proto.data_type()) {
    case P::FLOAT:
    case P::COMPLEX64: return packed(proto.float_data(), 4);
    case P::DOUBLE:
    case P::COMPLEX128: return packed(proto.double_data(), 8);
    case P::INT64: return packed(proto.int64_data(), width);
    case P::UINT32:
    case P::UINT64: return packed(proto.uint64_data(), width);
    default: return packed(proto.int32_data(), width);
  }
}

/// libonnx writes "FILE:LINE: FUNCTION: Assertion `CONDITION` failed: REASON", or ends at
/// "failed.".
std::string without_assertions(std::string message) {
  constexpr std::string_view kOpening = ": Assertion `", kClosing = "` failed";
  for (size_t at = 0; (at = message.find(kOpening)) != std::string::npos;) {
    const size_t location_end = message.rfind(": ", at - 1);
    const size_t start = location_end < at ? message.find_last_of(" \n", location_end) + 1 : 0;
    const size_t closing = std::min(message.find(kClosing, at), message.size());
    const size_t end = std::min(closing + kClosing.size() + 1, message.size());
    message.replace(start, end - start, end == message.size() ? "the model is malformed" : "");
  }
  return message;
}

}  // namespace

DType to_dtype(int64_t number) {
  return std::in_range<uint8_t>(number) ? static_cast<DType>(number) : DType::undefined;
}

bool is_plain(const onnx::TensorProto& tensor) {
  return bits(to_dtype(tensor.data_type())) > 0 && !tensor.has_segment() &&
         tensor.data_location() == onnx::TensorProto::DEFAULT;
}

Tensor take_tensor(onnx::TensorProto& proto) {
  try {
    if (!is_plain(proto)) fail("its element type or storage is not supported");
    Tensor tensor(to_dtype(proto.data_type()), {proto.dims().begin(), proto.dims().end()},
                  take_bytes(proto));
    onnx::TensorProto rest;
    if (proto.has_name()) rest.set_name(proto.name());
    if (proto.has_doc_string()) rest.set_doc_string(proto.doc_string());
    *rest.mutable_metadata_props() = proto.metadata_props();
    proto = std::move(rest);
    return tensor;
  } catch (const Error& error) {
    fail("tensor '{}': {}", proto.name(), error.what());
  }
}

void put_layout(const Tensor& tensor, onnx::TensorProto& proto) {
  proto.set_data_type(static_cast<int>(tensor.dtype()));
  proto.mutable_dims()->Assign(tensor.sizes().begin(), tensor.sizes().end());
}

void put_tensor(const Tensor& tensor, onnx::TensorProto& proto) {
  put_layout(tensor, proto);
  proto.set_raw_data(tensor.bytes());
}

Type read_type(const onnx::TypeProto& proto) {
  Type type{to_dtype(proto.tensor_type().elem_type())};
  if (!proto.tensor_type().has_shape()) return type;
  Shape& shape = type.shape.emplace();
  for (const auto& dim : proto.tensor_type().shape().dim()) {
    // Some exporters write these names for sizes that they know nothing about.
    const std::string& name = dim.dim_param();
    const bool is_name = !name.empty() && name != "?" && name != "None" && name != "-1";
    if (dim.has_dim_value() && dim.dim_value() >= 0) {
      shape.emplace_back(dim.dim_value());
    } else {
      shape.push_back(is_name ? Dim::named(name) : Dim::unknown());
    }
  }
  return type;
}

void put_type(const Type& type, onnx::TypeProto& proto) {
  onnx::TypeProto::Tensor& tensor = *proto.mutable_tensor_type();
  tensor.set_elem_type(static_cast<int>(type.dtype));
  if (!type.shape) return;
  onnx::TensorShapeProto& shape = *tensor.mutable_shape();
  for (const Dim& dim : *type.shape) {
    auto& written = *shape.add_dim();
    if (dim.is_static()) written.set_dim_value(dim.value());
    if (!dim.name().empty()) written.set_dim_param(dim.name());
  }
}

std::optional<Attribute> read_attribute(const onnx::AttributeProto& proto) {
  using P = onnx::AttributeProto;
  if (!proto.ref_attr_name().empty()) return std::nullopt;
  switch (proto.type()) {
    case P::INT: return proto.i();
    case P::FLOAT: return proto.f();
    case P::STRING: return proto.s();
    case P::STRINGS:
      if (proto.name() != kListOfWords) return std::nullopt;
      return join(std::vector<std::string>(proto.strings().begin(), proto.strings().end()), ",");
    case P::INTS: return Ints(proto.ints().begin(), proto.ints().end());
    case P::FLOATS: return std::vector<float>(proto.floats().begin(), proto.floats().end());
    case P::TENSOR:
      if (onnx::TensorProto copy = proto.t(); is_plain(copy)) return take_tensor(copy);
      return std::nullopt;
    default: return std::nullopt;
  }
}

void put_attribute(const std::string& name, const Attribute& attribute, onnx::NodeProto& node) {
  using P = onnx::AttributeProto;
  P& proto = *node.add_attribute();
  proto.set_name(name);
  if (const auto* integer = std::get_if<int64_t>(&attribute.value)) {
    proto.set_type(P::INT);
    proto.set_i(*integer);
  } else if (const auto* real = std::get_if<float>(&attribute.value)) {
    proto.set_type(P::FLOAT);
    proto.set_f(*real);
  } else if (const auto* text = std::get_if<std::string>(&attribute.value)) {
    proto.set_type(name == kListOfWords ? P::STRINGS : P::STRING);
    if (name == kListOfWords) {
      for (const auto word : std::views::split(*text, ','))
        proto.add_strings(std::string(word.begin(), word.end()));
    } else {
      proto.set_s(*text);
    }
  } else if (const auto* integers = std::get_if<Ints>(&attribute.value)) {
    proto.set_type(P::INTS);
    proto.mutable_ints()->Assign(integers->begin(), integers->end());
  } else if (const auto* reals = std::get_if<std::vector<float>>(&attribute.value)) {
    proto.set_type(P::FLOATS);
    proto.mutable_floats()->Assign(reals->begin(), reals->end());
  } else if (const auto* tensor = std::get_if<Tensor>(&attribute.value)) {
    proto.set_type(P::TENSOR);
    put_tensor(*tensor, *proto.mutable_t());
  } else {
    fail("{} is only for plans, and cannot be saved", node.op_type());
  }
}

onnx::NodeProto call_of(const Node& node) {
  auto call = parsed<onnx::NodeProto>(node.spec().carried);
  call.set_op_type(node.op());
  if (node.spec().carried.empty()) {
    for (const auto& [name, value] : node.attributes()) put_attribute(name, value, call);
    call.set_domain(node.foreign().domain);
  }
  for (size_t i = 0; i < node.inputs().size(); ++i)
    call.add_input(node.input(i) ? str("x{}", i) : "");
  for (const Value* output : node.outputs())
    call.add_output(output ? str("y{}", output->slot()) : "");
  return call;
}

PlainNumbers::PlainNumbers() {
  static const auto kPlain = newlocale(LC_ALL_MASK, "C", nullptr);
  before_ = uselocale(kPlain);
}
PlainNumbers::~PlainNumbers() { uselocale(before_); }

std::string one_line(std::string_view message) {
  constexpr size_t kLongest = 400;
  std::istringstream stream(without_assertions(std::string(message)));
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  std::string line = join(words, " ");
  if (line.size() <= kLongest) return line;
  return line.substr(0, kLongest / 2) + " ... " + line.substr(line.size() - kLongest / 2);
}

}  // namespace solder::proto
