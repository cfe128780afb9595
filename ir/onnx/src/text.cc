// ONNX's text syntax. libonnx's parser reads it, but its printer rounds floats, so this one writes.
//
// The syntax has no place for most doc strings and metadata. They go in comments of the form
//   #! KIND "NAME" FIELDS
// which merge FIELDS, in protobuf's text format, into that part of the model.
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/util/message_differencer.h>
#include <onnx/defs/parser.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <map>
#include <sstream>

#include "proto.h"
#include "solder/ir/limits.h"
#include "solder/ir/text.h"

namespace solder::proto {
namespace {

using google::protobuf::Message;

std::string quote(std::string_view text) {
  std::ostringstream stream;
  stream << std::quoted(text);
  return stream.str();
}

std::string identifier(const std::string& name) {
  const auto is_word = [](unsigned char c) { return c == '_' || (c < 128 && std::isalnum(c)); };
  const bool plain = !name.empty() && !std::isdigit(static_cast<unsigned char>(name[0])) &&
                     std::ranges::all_of(name, is_word) &&
                     !onnx::PrimitiveTypeNameMap::IsTypeName(name) && name != "seq" &&
                     name != "map" && name != "optional" && name != "sparse_tensor";
  return plain ? name : quote(name);
}

template <class Range, class Print>
std::string list(const Range& items, Print print, std::string_view separator = ", ") {
  std::vector<std::string> parts;
  for (const auto& item : items) parts.push_back(print(item));
  return join(parts, separator);
}

template <class Real>
std::string real_text(Real number) {
  if (std::fpclassify(number) == FP_SUBNORMAL)
    fail("ONNX's parser refuses the subnormal number {}", number);
  const std::string text = str("{}", number);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string integer_text(int64_t number) { return std::to_string(number); }
std::string dtype_text(int32_t dtype) { return onnx::PrimitiveTypeNameMap::ToString(dtype); }

template <class Typed>
std::string shaped_text(const Typed& type) {
  const std::string dims = list(
      type.shape().dim(),
      [](const auto& dim) {
        if (dim.has_dim_value()) return integer_text(dim.dim_value());
        return dim.has_dim_param() ? identifier(dim.dim_param()) : "?";
      },
      ",");
  const bool is_scalar = type.has_shape() && dims.empty();
  return dtype_text(type.elem_type()) + (is_scalar ? "" : "[" + dims + "]");
}

std::string type_text(const onnx::TypeProto& type) {
  if (type.has_tensor_type()) return shaped_text(type.tensor_type());
  if (type.has_sequence_type()) return "seq(" + type_text(type.sequence_type().elem_type()) + ")";
  if (type.has_optional_type())
    return "optional(" + type_text(type.optional_type().elem_type()) + ")";
  if (type.has_sparse_tensor_type())
    return "sparse_tensor(" + shaped_text(type.sparse_tensor_type()) + ")";
  if (!type.has_map_type()) return "";
  return str("map({}, {})", dtype_text(type.map_type().key_type()),
             type_text(type.map_type().value_type()));
}

std::string info_text(const onnx::ValueInfoProto& info) {
  return type_text(info.type()) + " " + identifier(info.name());
}

std::string elements_text(onnx::TensorProto proto) {
  if (!is_plain(proto)) return list(proto.string_data(), quote);
  const Tensor tensor = take_tensor(proto);
  // The syntax gives floats narrower than 32 bits, and packed types, by their bits.
  DType dtype = tensor.dtype();
  if (is_half(dtype)) dtype = DType::uint16;
  if (!is_numeric(dtype)) dtype = DType::uint8;
  std::vector<std::string> numbers;
  for (int64_t i = 0; i < std::ssize(tensor.bytes()) * 8 / bits(dtype); ++i) {
    const auto real = read_element<double>(tensor.data(), dtype, i);
    const auto integer = read_element<int64_t>(tensor.data(), dtype, i);
    switch (dtype) {
      case DType::float32: numbers.push_back(real_text(static_cast<float>(real))); break;
      case DType::float64: numbers.push_back(real_text(real)); break;
      case DType::uint64: numbers.push_back(std::to_string(static_cast<uint64_t>(integer))); break;
      default: numbers.push_back(integer_text(integer));
    }
  }
  return join(numbers);
}

std::string tensor_text(const onnx::TensorProto& tensor, const char* assign) {
  const std::string dims =
      tensor.dims().empty() ? "" : "[" + list(tensor.dims(), integer_text, ",") + "]";
  return str("{}{} {}{}{{{}}}", dtype_text(tensor.data_type()), dims,
             tensor.name().empty() ? "" : identifier(tensor.name()) + " ", assign,
             elements_text(tensor));
}

std::string graph_text(const onnx::GraphProto& graph, const std::string& indent);

std::string attribute_value(const onnx::AttributeProto& attribute, const std::string& indent) {
  using P = onnx::AttributeProto;
  const auto tensor = [](const auto& t) { return tensor_text(t, ""); };
  const auto graph = [&](const auto& g) { return graph_text(g, indent); };
  if (!attribute.ref_attr_name().empty()) return "@" + attribute.ref_attr_name();
  switch (attribute.type()) {
    case P::INT: return integer_text(attribute.i());
    case P::FLOAT: return real_text(attribute.f());
    case P::STRING: return quote(attribute.s());
    case P::TENSOR: return tensor(attribute.t());
    case P::GRAPH: return graph(attribute.g());
    case P::TYPE_PROTO: return type_text(attribute.tp());
    case P::INTS: return "[" + list(attribute.ints(), integer_text) + "]";
    case P::FLOATS: return "[" + list(attribute.floats(), real_text<float>) + "]";
    case P::STRINGS: return "[" + list(attribute.strings(), quote) + "]";
    case P::TENSORS: return "[" + list(attribute.tensors(), tensor) + "]";
    case P::GRAPHS: return "[" + list(attribute.graphs(), graph) + "]";
    default: fail("the syntax cannot hold attribute '{}'", attribute.name());
  }
}

std::string attribute_text(const onnx::AttributeProto& attribute, const std::string& indent) {
  return str("{}: {} = {}", attribute.name(),
             onnx::AttributeTypeNameMap::ToString(attribute.type()),
             attribute_value(attribute, indent));
}

template <class Nodes>
std::string body_text(const Nodes& nodes, const std::string& indent) {
  const std::string inner = indent + "  ";
  std::string text = indent + "{\n";
  for (const onnx::NodeProto& node : nodes) {
    const std::string attributes =
        list(node.attribute(), [&](const auto& a) { return attribute_text(a, inner); });
    text += str("{}{}{} = {}{}{}{} ({})\n", inner,
                node.name().empty() ? "" : "[" + identifier(node.name()) + "] ",
                list(node.output(), identifier), node.domain().empty() ? "" : node.domain() + ".",
                node.op_type(), node.overload().empty() ? "" : ":" + node.overload(),
                attributes.empty() ? "" : " <" + attributes + ">", list(node.input(), identifier));
  }
  return text + indent + "}";
}

std::string declarations_text(const std::vector<std::string>& lines, const std::string& indent) {
  if (lines.empty()) return "";
  return str("{0}<\n{0}  {1}\n{0}>\n", indent, join(lines, ",\n  " + indent));
}

std::string graph_text(const onnx::GraphProto& graph, const std::string& indent) {
  std::vector<std::string> lines;
  for (const auto& tensor : graph.initializer()) lines.push_back(tensor_text(tensor, "= "));
  for (const auto& info : graph.value_info()) lines.push_back(info_text(info));
  return str("{} ({}) => ({})\n{}{}", identifier(graph.name()), list(graph.input(), info_text),
             list(graph.output(), info_text), declarations_text(lines, indent),
             body_text(graph.node(), indent));
}

template <class Owner>
std::string opsets_text(const Owner& owner) {
  const auto entry = [](const auto& opset) {
    return str("{} : {}", quote(opset.domain()), opset.version());
  };
  return "opset_import: [" + list(owner.opset_import(), entry) + "]";
}

std::string function_text(const onnx::FunctionProto& function) {
  std::vector<std::string> attributes(function.attribute().begin(), function.attribute().end());
  for (const auto& attribute : function.attribute_proto())
    attributes.push_back(attribute_text(attribute, ""));
  std::vector<std::string> lines;
  for (const auto& info : function.value_info()) lines.push_back(info_text(info));
  return str("\n<domain: {}, {}{}>\n{}{} ({}) => ({})\n{}{}\n", quote(function.domain()),
             opsets_text(function),
             function.overload().empty() ? "" : ", overload: " + quote(function.overload()),
             identifier(function.name()), attributes.empty() ? "" : " <" + join(attributes) + ">",
             list(function.input(), identifier), list(function.output(), identifier),
             declarations_text(lines, ""), body_text(function.node(), ""));
}

/// A part of the model that a note can address, and its fields that the syntax leaves out.
struct Part {
  Message* message;
  std::vector<std::string> noted;
};

/// Keyed by `KIND "NAME"`. A node goes by its first output.
std::map<std::string, Part> addressable_parts(onnx::ModelProto& model) {
  std::map<std::string, Part> parts;
  const auto add = [&](const std::string& kind, const std::string& name, Message& message,
                       std::vector<std::string> noted = {}) {
    noted.insert(noted.end(), {"doc_string", "metadata_props"});
    if (name.find('\n') == std::string::npos)
      parts[kind + " " + quote(name)] = {&message, std::move(noted)};
  };
  const auto add_nodes = [&](const std::string& scope, auto& nodes) {
    for (auto& node : nodes) {
      if (node.output_size() > 0)
        add("node", scope + node.output(0), node, {"device_configurations"});
    }
  };
  add("model", "", model,
      {"producer_name", "producer_version", "domain", "model_version", "training_info",
       "configuration"});
  const std::function<void(const std::string&, onnx::GraphProto&)> add_graph =
      [&](const std::string& scope, onnx::GraphProto& graph) {
        add("graph", scope, graph, {"sparse_initializer", "quantization_annotation"});
        for (auto& info : *graph.mutable_input()) add("input", scope + info.name(), info);
        for (auto& info : *graph.mutable_output()) add("output", scope + info.name(), info);
        for (auto& info : *graph.mutable_value_info()) add("value", scope + info.name(), info);
        for (auto& tensor : *graph.mutable_initializer())
          add("tensor", scope + tensor.name(), tensor);
        add_nodes(scope, *graph.mutable_node());
        for (auto& node : *graph.mutable_node()) {
          int count = 0;
          const std::string owner = node.output().empty() ? "" : node.output(0);
          for_each_subgraph(node, [&](onnx::GraphProto& inner) {
            add_graph(str("{}{}/{}/", scope, owner, count++), inner);
          });
        }
      };
  add_graph("", *model.mutable_graph());
  for (auto& function : *model.mutable_functions()) {
    const std::string name =
        str("{}.{}:{}", function.domain(), function.name(), function.overload());
    add("function", name, function);
    add_nodes(name + "/", *function.mutable_node());
  }
  return parts;
}

std::string notes_text(onnx::ModelProto& model) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  std::string text;
  for (const auto& [address, part] : addressable_parts(model)) {
    const std::unique_ptr<Message> note(part.message->New());
    std::vector<const google::protobuf::FieldDescriptor*> fields;
    for (const std::string& name : part.noted)
      fields.push_back(note->GetDescriptor()->FindFieldByName(name));
    note->GetReflection()->SwapFields(note.get(), part.message, fields);
    std::string line;
    if (printer.PrintToString(*note, &line) && !line.empty()) {
      text += str("#! {} {}\n", address, line.substr(0, line.size() - 1));
    }
    note->GetReflection()->SwapFields(note.get(), part.message, fields);
  }
  return text.empty() ? "" : "\n" + text;
}

void apply_notes(std::string_view text, onnx::ModelProto& model) {
  struct Silence : google::protobuf::io::ErrorCollector {
    void RecordError(int /*line*/, int /*column*/, absl::string_view /*message*/) override {}
  } silence;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&silence);
  parser.SetRecursionLimit(3 * limits::kSubgraphDepth);
  const std::map<std::string, Part> parts = addressable_parts(model);
  std::istringstream lines{std::string(text)};
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("#! ")) continue;
    std::istringstream words(line.substr(3));
    std::string kind;
    std::string name;
    std::string fields;
    std::getline(words >> kind >> std::quoted(name), fields);
    const auto found = parts.find(kind + " " + quote(name));
    if (found == parts.end()) continue;
    const auto& [message, noted] = found->second;
    const std::unique_ptr<Message> note(message->New());
    if (!parser.MergeFromString(fields, note.get()))
      fail("cannot read the note on {}", found->first);
    std::vector<const google::protobuf::FieldDescriptor*> given;
    note->GetReflection()->ListFields(*note, &given);
    for (const auto* field : given) {
      if (std::ranges::count(noted, field->name()) == 0)
        fail("the note on {} cannot set '{}'", found->first, std::string(field->name()));
    }
    message->MergeFrom(*note);
  }
}

/// libonnx's parser recurses once for each.
void check_brackets(std::string_view text) {
  constexpr int kMostOpen = 4 * limits::kSubgraphDepth;
  int open = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '#') i = std::min(text.find('\n', i), text.size());
    if (c == '"') {
      for (++i; i < text.size() && text[i] != '"';) i += text[i] == '\\' ? 2 : 1;
    }
    if (c == '(' || c == '{' || c == '[' || c == '<') ++open;
    if (c == ')' || c == '}' || c == ']' || (c == '>' && i > 0 && text[i - 1] != '=')) --open;
    if (open > kMostOpen)
      fail("its subgraphs or types nest more than {} deep", limits::kSubgraphDepth);
  }
}

void use_raw_bytes(onnx::ModelProto& model) {
  for_each_tensor(model, [](onnx::TensorProto& tensor) {
    if (is_plain(tensor)) put_tensor(take_tensor(tensor), tensor);
  });
}

}  // namespace

onnx::ModelProto parse_text(std::string_view text) {
  const std::string source = decode_text(text);
  if (const size_t at = source.find('\0'); at != std::string::npos)
    fail("its text has a zero byte at {}; UTF-16 needs a byte-order mark", at);
  size_t first = 0;
  while ((first = source.find_first_not_of(" \t\r\n", first)) < source.size() &&
         source[first] == '#')
    first = source.find('\n', first);
  if (first >= source.size() || source[first] != '<')
    fail("it is not an ONNX model: as text, that starts with <ir_version: ...>");
  check_brackets(source);
  const PlainNumbers numbers;
  onnx::ModelProto model;
  onnx::OnnxParser parser(source.c_str());
  try {
    const auto status = parser.Parse(model);
    if (!status.IsOK()) fail("{}", one_line(status.ErrorMessage()));
  } catch (const std::logic_error&) {
    fail("the number before {} is malformed or out of range", parser.GetCurrentPos());
  }
  apply_notes(source, model);
  return model;
}

std::string print_text(onnx::ModelProto model) {
  try {
    std::string text =
        str("<ir_version: {}, {}>\n{}\n{}", model.ir_version(), opsets_text(model),
            graph_text(model.graph(), ""), list(model.functions(), function_text, ""));
    text += notes_text(model);

    onnx::ModelProto read_back = parse_text(text);
    use_raw_bytes(model);
    use_raw_bytes(read_back);
    std::string differences;
    google::protobuf::util::MessageDifferencer differencer;
    differencer.set_message_field_comparison(
        google::protobuf::util::MessageDifferencer::EQUIVALENT);
    differencer.ReportDifferencesToString(&differences);
    if (!differencer.Compare(model, read_back)) fail("{}", one_line(differences));
    return text;
  } catch (const Error& error) {
    fail("this model cannot be written as text exactly ({}); write .onnx instead", error.what());
  }
}

}  // namespace solder::proto
