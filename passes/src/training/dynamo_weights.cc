// The dynamo exporter folds small expressions of a module's tensors, and records from which.
#include <algorithm>
#include <set>

#include "solder/ir/recurrence.h"
#include "training/findings.h"
#include "training/weights.h"

namespace solder::passes {
namespace {

/// Each element of its result is another one of its argument's.
bool rearranges(const std::string& op) {
  static const std::set<std::string, std::less<>> kOps = {
      "_unsafe_view", "alias",     "clone",     "contiguous", "flatten", "narrow",
      "permute",      "reshape",   "select",    "slice",      "squeeze", "t",
      "transpose",    "unflatten", "unsqueeze", "view"};
  return kOps.contains(op);
}

/// Whether the steps within its call that come before `node` only rearrange a parameter.
bool reads_plainly(const Node* node) {
  const std::optional<TorchCall> call = node ? TorchCall::of(*node) : std::nullopt;
  return !call || call->op == "linear" || call->op == "prelu" || call->op.ends_with("_norm") ||
         call->op.starts_with("conv") || rearranges(call->op);
}

/// Its call reorders the gates, and joins the directions and the two biases.
bool is_recurrent_weight(const Use& use) {
  return use.node && is_recurrent(*use.node) && use.index >= RecurrentInput::w &&
         use.index <= RecurrentInput::b;
}

/// The input and the first states, from whose sizes the call knows where to cut its weights.
std::vector<std::string> sizing_arguments(const Node& recurrent) {
  std::vector<std::string> tensors = TorchCall::of(recurrent).value_or(TorchCall()).tensors;
  tensors.resize(std::min<size_t>(tensors.size(), recurrent.is("LSTM") ? 3 : 2));
  return tensors;
}

class WeightReader {
 public:
  WeightReader(const ModuleSignature& module, Findings& findings)
      : module_(module), findings_(findings) {}

  void read(Value* value) {
    const std::vector<std::string> sources = folded_from(*value);
    const std::string kind = recorded_kind(*value);
    const ModuleTensor* itself = module_.named(value->name());
    if (itself ? itself->is_parameter : kind == "PARAMETER") {
      findings_.parameters.insert(value);
      std::vector<Value*>& forms = forms_[value->name()];
      forms.insert(forms.begin(), value);
    } else if (itself || kind == "BUFFER" || kind == "CONSTANT_TENSOR" ||
               (sources.empty() && module_.is_recorded() && value->name().starts_with("val_"))) {
      findings_.constants.insert(value);
    } else if (!sources.empty()) {
      read_folded(value, sources);
    }
  }

  /// A parameter that is stored in several forms trains as one.
  void tie_forms() {
    for (const auto& [name, forms] : forms_) {
      Value* weight = forms[0];
      for (Value* copy : std::span(forms).subspan(1)) {
        const bool is_same = copy->dtype() == weight->dtype() &&
                             copy->stored()->bytes() == weight->stored()->bytes();
        const bool is_transposed = is_transpose_of(*copy->stored(), *weight->stored());
        if (is_same || is_transposed) {
          findings_.ties.push_back(
              {weight, copy, is_transposed && (!is_same || weight->name() == name)});
        } else {
          findings_.obstacles.push_back(
              {.values = {weight, copy},
               .message = str("{} and {} are parts of parameter '{}' that may overlap; {}", *weight,
                              *copy, name, kDynamoAdvice)});
        }
      }
    }
  }

 private:
  bool is_parameter(const std::string& name) const {
    if (!module_.is_recorded()) return name.ends_with("weight") || name.ends_with("bias");
    const ModuleTensor* tensor = module_.named(name);
    return tensor && tensor->is_parameter;
  }

  void read_folded(Value* value, std::vector<std::string> steps) {
    const bool is_solders = is_folded_by_solder(*value);
    if (is_solders && !module_.is_recorded()) return;
    std::vector<std::string> parameters;
    std::ranges::copy_if(steps, std::back_inserter(parameters),
                         [&](const std::string& name) { return is_parameter(name); });
    (parameters.empty() ? findings_.constants : findings_.parameters).insert(value);
    if (parameters.empty() || is_solders) return;

    const bool is_joined = std::ranges::all_of(value->uses(), is_recurrent_weight);
    if (!is_joined) parameters.resize(1);
    for (const Use& use : is_joined ? value->uses() : std::span<const Use>()) {
      for (const std::string& name : sizing_arguments(*use.node)) std::erase(steps, name);
    }
    for (const std::string& name : parameters) std::erase(steps, name);
    steps.push_back(value->name());
    const bool is_inner = value->name().starts_with("val_");
    if (std::ranges::all_of(steps,
                            [](const std::string& name) {
                              return name.starts_with("val_") || rearranges(stem_of(name));
                            }) &&
        (!is_inner || is_joined || std::ranges::all_of(value->uses(), reads_plainly, &Use::node))) {
      for (const std::string& name : parameters) forms_[name].push_back(value);
      return;
    }
    findings_.obstacles.push_back(
        {.values = {value},
         .message = str("the exporter computed {} from parameter '{}', and it would not train as "
                        "that does; {}",
                        *value, parameters[0], kDynamoAdvice)});
  }

  const ModuleSignature& module_;
  Findings& findings_;
  std::map<std::string, Values> forms_;  // Of each parameter, itself first.
};

}  // namespace

void examine_dynamo_weights(const Graph& graph, const ModuleSignature& module, Findings& findings) {
  WeightReader reader(module, findings);
  for (Value* value : graph.sources()) {
    if (may_be_weight(*value)) reader.read(value);
  }
  reader.tie_forms();
}

}  // namespace solder::passes
