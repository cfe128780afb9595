#include "training/records.h"

#include <algorithm>
#include <ranges>
#include <sstream>

#include "solder/ir/io.h"
#include "solder/ir/op.h"

namespace solder::passes {
namespace {

constexpr const char* kSignatureKey = "pkg.torch.export.ExportedProgram.graph_signature";
constexpr const char* kCallKey = "pkg.torch.onnx.fx_node";
constexpr const char* kScopesKey = "pkg.torch.onnx.name_scopes";
constexpr const char* kSourceKey = "pkg.torch.onnx.stack_trace";
constexpr const char* kKindKey = "pkg.torch.export.graph_signature.InputSpec.kind";
constexpr const char* kFoldedKey = "pkg.onnxscript.optimizer.folded_from";  // A Python list.
constexpr const char* kOwnFoldKey = "solder.folded";                        // One of these two.
constexpr const char* kMoved = "moved";
constexpr const char* kComputed = "computed";

/// Empty if either end is missing.
std::string text_between(std::string_view text, std::string_view open, std::string_view close) {
  const size_t first = text.find(open);
  if (first == std::string_view::npos) return "";
  text.remove_prefix(first + open.size());
  const size_t last = text.find(close);
  return last == std::string_view::npos ? "" : std::string(text.substr(0, last));
}

std::vector<std::string> cut_at(std::string_view text, std::string_view separator) {
  std::vector<std::string> parts;
  for (const auto part : std::views::split(text, separator))
    parts.emplace_back(part.begin(), part.end());
  return parts;
}

std::string first_word(const std::string& text) {
  constexpr const char* kEnds = " ,:)]}";
  const size_t first = std::min(text.find_first_not_of(' '), text.size());
  return text.substr(first, text.find_first_of(kEnds, first) - first);
}

/// Each element of the result is another one of the operands'.
bool only_moves(const Node& node) {
  return node.def()->is_view || node.is("Transpose") || node.is("Concat") || node.is("Split") ||
         node.is("Slice");
}

}  // namespace

// An entry is `p_w: PARAMETER target='w'` on a line, or before PyTorch 2.8
// `InputSpec(kind=<InputKind.PARAMETER: 2>, arg=TensorArgument(name='p_w'), target='w', ...)`.
ModuleSignature::ModuleSignature(const Graph& graph) {
  const std::string text = metadata_of(graph, kSignatureKey);
  is_recorded_ = !text.empty();
  const bool has_lines = text.find("Spec(") == std::string::npos;
  for (const std::string& entry : cut_at(text, has_lines ? "\n" : "Spec(")) {
    const auto says = [&](const char* word) { return entry.find(word) != std::string::npos; };
    const std::string call = has_lines ? first_word(entry) : text_between(entry, "name='", "'");
    const std::string name = text_between(entry, "target='", "'");
    if (says("USER_OUTPUT")) results_.push_back(call);
    if (says("_MUTATION") && by_name_.contains(name)) tensors_[by_name_[name]].is_updated = true;
    if (name.empty() || says("_MUTATION")) continue;
    by_name_[name] = by_placeholder_[call] = tensors_.size();
    tensors_.push_back({call, name, says(has_lines ? ": PARAMETER" : "InputKind.PARAMETER")});
  }
}

const ModuleTensor* ModuleSignature::find(const Index& index, const std::string& key) const {
  const auto found = index.find(key);
  return found == index.end() ? nullptr : &tensors_[found->second];
}

// %y : [num_users=1] = call_function[target=torch.ops.aten.add.Tensor](args = (%a, 1), kwargs = {})
std::optional<TorchCall> TorchCall::of(const Node& node) {
  const std::string text = metadata_of(node, kCallKey);
  const size_t arguments = text.find("(args = (");
  if (!text.starts_with('%') || arguments == std::string::npos) return std::nullopt;
  const std::vector<std::string> path = cut_at(text_between(text, "target=", "]"), ".");
  TorchCall call{.name = first_word(text.substr(1)),
                 .op = path.size() > 3 ? path[3] : "",
                 .words = cut_at(text_between(text, "(args = (", "), kwargs"), ", ")};
  for (const std::string& rest : cut_at(text.substr(arguments), "%") | std::views::drop(1))
    call.tensors.push_back(first_word(rest));
  return call;
}

// ['', 'encoder', 'encoder.norm', 'layer_norm']
std::string submodule_of(const Node& node) {
  const std::vector<std::string> scopes = cut_at(metadata_of(node, kScopesKey), "', '");
  return scopes.size() > 2 ? scopes[scopes.size() - 2] : "";
}

bool has_in_its_source(const Node& node, std::string_view word) {
  return metadata_of(node, kSourceKey).find(word) != std::string::npos;
}

std::string stem_of(const std::string& name) {
  const size_t last = name.find_last_not_of("0123456789");
  return last != std::string::npos && last + 1 < name.size() && name[last] == '_'
             ? name.substr(0, last)
             : name;
}

std::string recorded_kind(const Value& value) { return metadata_of(value, kKindKey); }

std::vector<std::string> folded_from(const Value& value) {
  std::istringstream list(metadata_of(value, kFoldedKey));
  std::vector<std::string> names;
  for (std::string name; std::getline(list, name, '\'') && std::getline(list, name, '\'');)
    names.push_back(name);
  return names;
}

void set_folded_from(Graph& graph, Value* value, const std::vector<std::string>& names) {
  set_metadata(graph, value, kFoldedKey, str("['{}']", join(names, "', '")));
}

void record_fold(Graph& graph, const Node& node, Value* constant) {
  constexpr size_t kMostNames = 16;
  std::vector<std::string> names;
  bool is_computed = !only_moves(node);
  bool is_of_buffers = true;
  for (const Value* input : node.inputs()) {
    if (!input || input->origin() != Origin::initializer || !is_float(input->dtype())) continue;
    const std::string kind = recorded_kind(*input);
    if (input->type().rank() == 0 && kind != "PARAMETER") continue;
    std::vector<std::string> sources = folded_from(*input);
    if (sources.empty()) sources = {input->name()};
    for (const std::string& name : sources) {
      if (!name.empty() && names.size() < kMostNames && std::ranges::count(names, name) == 0)
        names.push_back(name);
    }
    is_computed |= is_computed_by_solder(*input);
    is_of_buffers &= kind == "BUFFER" || kind == "CONSTANT_TENSOR";
  }
  if (!names.empty()) set_folded_from(graph, constant, names);
  if (is_of_buffers) set_metadata(graph, constant, kKindKey, "BUFFER");
  set_metadata(graph, constant, kOwnFoldKey, is_computed ? kComputed : kMoved);
}

bool is_folded_by_solder(const Value& value) { return !metadata_of(value, kOwnFoldKey).empty(); }

bool is_computed_by_solder(const Value& value) {
  return metadata_of(value, kOwnFoldKey) == kComputed;
}

}  // namespace solder::passes
