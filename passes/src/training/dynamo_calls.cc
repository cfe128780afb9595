// The dynamo exporter records, for each node, the call that it came from. Its optimizer then merges
// equal tensors and drops what changes no value. Where a node's operands are not its call's
// arguments, that has happened.
#include <algorithm>
#include <set>
#include <unordered_map>

#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"
#include "training/findings.h"
#include "training/weights.h"

namespace solder::passes {
namespace {

using Words = std::set<std::string, std::less<>>;

/// Calls that may return their first argument, and so leave no node.
bool may_change_nothing(const std::string& op) {
  static const Words kOps = {"_to_copy",  "_unsafe_view", "alias",
                             "clone",     "contiguous",   "convert_element_type_default",
                             "dropout",   "expand",       "flatten",
                             "getitem",   "permute",      "reshape",
                             "slice",     "squeeze",      "t",
                             "to",        "transpose",    "type_as",
                             "unsqueeze", "view"};
  return kOps.contains(op);
}

bool is_arithmetic(const std::string& op) {
  return op == "add" || op == "sub" || op == "mul" || op == "div";
}

bool makes_a_constant(const std::string& op) {
  return std::ranges::any_of(
      Words{"arange", "eye", "full", "lift", "new_", "ones", "scalar", "zeros"},
      [&](const std::string& start) { return op.starts_with(start); });
}

bool takes_a_bias(const Node& node) {
  return (node.is("Gemm") || node.is("Conv") || node.is("ConvTranspose")) && !node.input(2);
}

/// A call, and the nodes that it became.
struct Translation {
  TorchCall call;
  std::vector<Node*> nodes;
};

class CallReader {
 public:
  CallReader(const Graph& graph, const ModuleSignature& module, Findings& findings)
      : graph_(graph), module_(module), findings_(findings) {}

  void run() {
    collect();
    for (const Translation& translation : translations_) {
      if (read_batch_norm(translation)) continue;
      read_operands(translation);
    }
    for (const std::string& result : module_.results()) {
      if (!places_.contains(result) && is_arithmetic(stem_of(result))) has_lost_arithmetic_ = true;
    }
    // Solder's own rewrites leave nodes with no record, which explain nothing.
    if (is_rewritten_) return;
    report_lost_parameters();
    report_lost_detach();
    report_updated_buffers();
  }

 private:
  void collect() {
    for (const Value* source : graph_.sources()) {
      for (const std::string& name : names_of(*source)) traced_.insert(name);
      if (is_of_module(*source)) weighted_.insert(source);
    }
    for (Node* node : graph_.nodes()) {
      if (std::ranges::any_of(node->inputs(), [&](Value* x) { return weighted_.contains(x); }) &&
          !node->is("Shape"))
        weighted_.insert(node->outputs().begin(), node->outputs().end());
      is_rewritten_ |= node->op().starts_with("Fused") || node->is("Linear");
      std::optional<TorchCall> call = TorchCall::of(*node);
      if (!call) continue;
      traced_.insert(call->tensors.begin(), call->tensors.end());
      call_of_[node] = call->name;
      const auto [place, is_new] = places_.try_emplace(call->name, translations_.size());
      if (is_new) translations_.push_back({*std::move(call)});
      translations_[place->second].nodes.push_back(node);
    }
  }

  /// What calls may name it by.
  std::vector<std::string> names_of(const Value& value) const {
    std::vector<std::string> names =
        value.stored() ? folded_from(value) : std::vector<std::string>();
    names.push_back(value.name());
    for (std::string& name : names) {
      if (const ModuleTensor* tensor = module_.named(name)) name = tensor->placeholder;
    }
    if (call_of_.contains(value.producer())) names.push_back(call_of_.at(value.producer()));
    return names;
  }

  bool is_of_module(const Value& value) const {
    return may_be_weight(value) && std::ranges::any_of(names_of(value), [&](const auto& name) {
             return module_.behind(name) != nullptr;
           });
  }

  /// Returns whether the norm is gone.
  bool read_batch_norm(const Translation& translation) {
    const auto& [call, nodes] = translation;
    if (call.op.find("batch_norm") == std::string::npos) return false;
    for (Node* node : nodes) {
      if (node->is("BatchNormalization") &&
          !node->attributes().as<attr::BatchNorm>().training_mode &&
          std::ranges::count(call.words, "True") > 0 && behind_copies(node->input(3))->stored())
        findings_.training_norms.push_back(node);
      if (!node->is("Conv") && !node->is("ConvTranspose") && !node->is("Gemm")) continue;
      Obstacle obstacle{.message = str("the exporter folded a batch norm into {}, and the pair "
                                       "would not train as it does in PyTorch; {}",
                                       *node->input(1), kDynamoAdvice)};
      for (Value* weight : std::span(node->inputs()).subspan(1)) {
        obstacle.values.push_back(weight);
        findings_.parameters.insert(weight);
      }
      for (const std::string& name : call.tensors) {
        const ModuleTensor* tensor = module_.behind(name);
        if (tensor && tensor->is_parameter) obstacle.lost.push_back(tensor->name);
      }
      findings_.obstacles.push_back(std::move(obstacle));
      return true;
    }
    return false;
  }

  /// What the nodes read from outside the call.
  std::vector<Use> operands_of(const Translation& translation) const {
    std::vector<Use> uses;
    for (Node* node : translation.nodes) {
      for (size_t i = 0; i < node->inputs().size(); ++i) {
        const Value* value = node->input(i);
        if (value && std::ranges::count(translation.nodes, value->producer()) == 0)
          uses.push_back({node, i});
      }
    }
    return uses;
  }

  /// Pairs the operands that no argument names with the arguments that no operand has, in order.
  void read_operands(const Translation& translation) {
    std::vector<Use> uses = operands_of(translation);
    std::vector<std::string> open = translation.call.tensors;
    std::unordered_map<const Value*, std::string> own;
    for (const auto& [node, slot] : uses) {
      for (const std::string& name : names_of(*node->input(slot))) {
        if (std::ranges::count(open, name) > 0) own.try_emplace(node->input(slot), name);
      }
    }
    const auto is_owned = [&](const std::string& name) {
      return std::ranges::any_of(own, [&](const auto& entry) { return entry.second == name; });
    };
    std::erase_if(open, [](const std::string& name) { return name.starts_with("sym_"); });
    std::erase_if(uses, [&](const Use& use) { return !may_be_argument(use); });
    std::set<const Value*> strangers;
    for (const auto& [node, slot] : uses) {
      if (!own.contains(node->input(slot))) strangers.insert(node->input(slot));
    }
    // With an argument to spare, an operand that is read twice stands for two.
    const bool has_spare =
        std::ssize(open) - std::ranges::count_if(open, is_owned) > std::ssize(strangers);

    std::unordered_map<const Value*, std::string> last;
    for (const Use& use : uses) {
      const Value* value = use.node->input(use.index);
      const auto reads_it = [&](const Use& x) { return x.node->input(x.index) == value; };
      const std::string name = own.contains(value) ? own.at(value) : "";
      const bool is_doubled = has_spare && std::ranges::count_if(uses, reads_it) >
                                               std::ranges::count(translation.call.tensors, name);
      if (!name.empty() && !is_doubled) continue;
      const auto fits = [&](const std::string& other) {
        return (other == name || !is_owned(other)) && (value->stored() || !module_.behind(other));
      };
      auto found = std::ranges::find_if(
          open, [&](const std::string& other) { return fits(other) && module_.behind(other); });
      if (found == open.end()) found = std::ranges::find_if(open, fits);
      if (found != open.end()) {
        last[value] = *found;
        open.erase(found);
      } else if (!name.empty()) {
        continue;
      }
      if (name.empty() || last[value] != name) read_stand_in(use, last[value]);
    }
    for (const std::string& name : open) {
      if (!is_owned(name) && module_.behind(name)) read_dropped(translation, *module_.behind(name));
    }
  }

  bool may_be_argument(const Use& use) const {
    const Value& value = *use.node->input(use.index);
    const OpDef* def = use.node->def();
    if (def && (std::ranges::count(def->type_inputs, use.index) > 0 ||
                std::ranges::count(def->static_inputs, use.index) > 0))
      return false;
    return !value.stored() || is_of_module(value);
  }

  /// The use reads its value in place of `argument`, which is empty for a constant.
  void read_stand_in(const Use& use, const std::string& argument) {
    Value* value = use.node->input(use.index);
    const Node* producer = value->producer();
    const std::string op = stem_of(argument);
    if (const ModuleTensor* tensor = module_.behind(argument)) {
      const bool is_folded = !folded_from(*value).empty();
      findings_.splits.push_back({use, is_folded ? "val_" + tensor->name : tensor->name,
                                  std::vector(is_folded ? 1 : 0, tensor->name)});
    } else if (op.starts_with("detach")) {
      findings_.detached.push_back(use);
    } else if (value->stored() && (argument.empty() || makes_a_constant(op))) {
      findings_.splits.push_back({use});
    } else if (value->stored()) {
      if (value->uses().size() > 1 || !may_change_nothing(op)) merged_ = value;
    } else if (call_of_.contains(producer) && stem_of(call_of_.at(producer)) == op) {
      const bool is_direct = std::ranges::any_of(
          producer->inputs(), [&](const Value* x) { return x && is_of_module(*x); });
      if (weighted_.contains(value) && (is_direct || !may_change_nothing(op))) merged_ = value;
    }
    const bool is_anothers_result =
        call_of_.contains(producer) &&
        (stem_of(call_of_.at(producer)) == op || value->name().starts_with("val_"));
    if (is_anothers_result && weighted_.contains(value) && is_float(value->dtype()))
      repeated_ = value;
    has_lost_arithmetic_ |= is_arithmetic(op) && is_float(value->dtype());
  }

  void read_dropped(const Translation& translation, const ModuleTensor& tensor) {
    if (!tensor.is_parameter) return;
    const auto layer = std::ranges::find_if(translation.nodes,
                                            [](const Node* node) { return takes_a_bias(*node); });
    if (layer != translation.nodes.end()) {
      findings_.biases.push_back({*layer, tensor.name});
    } else if (is_arithmetic(translation.call.op)) {
      traced_.erase(tensor.placeholder);
      has_lost_arithmetic_ = true;
    }
  }

  // A parameter that leaves no trace is most often unused, or another name of a tied one.
  void report_lost_parameters() {
    for (const auto& [placeholder, name, is_parameter, is_updated] : module_.tensors()) {
      if (!is_parameter || traced_.contains(placeholder)) continue;
      const bool is_of_layer = name.ends_with("weight") || name.ends_with("bias");
      if (!merged_ && (is_of_layer || !has_lost_arithmetic_)) continue;
      const std::string cause = merged_ ? str("merged what it gives with the equal {}", *merged_)
                                        : "dropped it for being 0 or 1";
      findings_.obstacles.push_back(
          {.lost = {name},
           .message = str("parameter '{}' is not in the file, and the exporter may have {}; {}, or "
                          "--freeze it if the model does not use it",
                          name, cause, kDynamoAdvice)});
    }
  }

  // `f(x)` and `f(x.detach())` have one value, so only one of them is left.
  void report_lost_detach() {
    const auto is_weighted = [&](const Use& x) {
      return weighted_.contains(x.node->input(x.index));
    };
    const auto tells = [](const Node* node) { return has_in_its_source(*node, "detach"); };
    if (!repeated_ || (std::ranges::none_of(findings_.detached, is_weighted) &&
                       std::ranges::none_of(graph_.nodes(), tells)))
      return;
    findings_.obstacles.push_back(
        {.message = str("the exporter merged two calls into {}, and one may have been on a "
                        "detached tensor; {}",
                        *repeated_, kDynamoAdvice),
         .remedy = Obstacle::Remedy::exporting});
  }

  // A batch norm's are the only ones that the graph can update.
  void report_updated_buffers() {
    Words of_batch_norms;
    Words of_instance_norms;
    for (const auto& [call, nodes] : translations_) {
      if (call.op.find("batch_norm") != std::string::npos)
        of_batch_norms.insert(call.tensors.begin(), call.tensors.end());
      if (call.op == "instance_norm" && call.words.size() > 5 && call.words[5] == "True")
        of_instance_norms.insert(call.words.begin() + 3, call.words.begin() + 5);
    }
    for (const ModuleTensor& tensor : module_.tensors()) {
      const std::string& name = tensor.placeholder;
      if (!(tensor.is_updated || of_instance_norms.contains("%" + name)) ||
          of_batch_norms.contains(name) || !traced_.contains(name))
        continue;
      findings_.obstacles.push_back(
          {.lost = {tensor.name},
           .message = str("the module updates '{}' on each step, and the file does not; export it "
                          "in evaluation mode, or --freeze that",
                          tensor.name),
           .remedy = Obstacle::Remedy::freezing});
    }
  }

  const Graph& graph_;
  const ModuleSignature& module_;
  Findings& findings_;
  std::vector<Translation> translations_;
  std::unordered_map<std::string, size_t> places_;  // Among those, by the call's name.
  std::unordered_map<const Node*, std::string> call_of_;
  Words traced_;                               // Placeholders that some value or call names.
  std::unordered_set<const Value*> weighted_;  // What depends on the module's tensors.
  const Value* merged_ = nullptr;              // One that stands for two calls' results.
  const Value* repeated_ = nullptr;  // The same, even if no weight need have been merged for that.
  bool has_lost_arithmetic_ = false, is_rewritten_ = false;
};

}  // namespace

void examine_dynamo_calls(const Graph& graph, const ModuleSignature& module, Findings& findings) {
  CallReader(graph, module, findings).run();
}

}  // namespace solder::passes
