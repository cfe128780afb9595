// What the exporters, and Solder's own passes, record in a model of where its parts came from.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "solder/ir/graph.h"

namespace solder::passes {

/// A tensor of the PyTorch module.
struct ModuleTensor {
  std::string placeholder;  ///< What calls name it, such as `p_fc_weight`.
  std::string name;         ///< Such as `fc.weight`.
  bool is_parameter = false;
  bool is_updated = false;  ///< By the module's forward pass.
};

/// The dynamo exporter's graph signature.
class ModuleSignature {
 public:
  explicit ModuleSignature(const Graph& graph);

  bool is_recorded() const { return is_recorded_; }
  const std::vector<ModuleTensor>& tensors() const { return tensors_; }
  /// The calls whose results the module returns.
  const std::vector<std::string>& results() const { return results_; }
  /// Each gives null if there is none.
  const ModuleTensor* named(const std::string& name) const { return find(by_name_, name); }
  const ModuleTensor* behind(const std::string& placeholder) const {
    return find(by_placeholder_, placeholder);
  }

 private:
  using Index = std::map<std::string, size_t>;
  const ModuleTensor* find(const Index& index, const std::string& key) const;

  bool is_recorded_ = false;
  std::vector<ModuleTensor> tensors_;
  std::vector<std::string> results_;
  Index by_name_, by_placeholder_;
};

/// The call of PyTorch's that the dynamo exporter made a node from.
struct TorchCall {
  std::string name;                  ///< Such as `linear_1`.
  std::string op;                    ///< Such as `linear`.
  std::vector<std::string> tensors;  ///< The calls and placeholders that it reads, in order.
  std::vector<std::string> words;    ///< Its arguments as printed, cut at each comma.

  static std::optional<TorchCall> of(const Node& node);
};
/// The submodule that made the call, such as `encoder.norm`. Empty for the root, or with no record.
std::string submodule_of(const Node& node);
/// Whether it is in the lines of Python that led to the node.
bool has_in_its_source(const Node& node, std::string_view word);
/// The op in a call's name: `linear` for `linear_1`.
std::string stem_of(const std::string& name);

/// "PARAMETER", "BUFFER" and so on, if the value's own record says.
std::string recorded_kind(const Value& value);
/// The values that a constant was folded from, however far back. Empty if it was not.
std::vector<std::string> folded_from(const Value& value);
void set_folded_from(Graph& graph, Value* value, const std::vector<std::string>& names);

/// Records that Solder folded `node` into `constant`.
void record_fold(Graph& graph, const Node& node, Value* constant);
bool is_folded_by_solder(const Value& value);
/// Whether that did more than move the elements of weights.
bool is_computed_by_solder(const Value& value);

}  // namespace solder::passes
