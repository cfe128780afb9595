// Where an exported graph differs, for training, from the module that it was exported from.
#pragma once

#include <unordered_set>

#include "solder/passes/training.h"
#include "training/records.h"

namespace solder::passes {

/// Why training would leave PyTorch's, where the file lacks what it takes to mend that.
struct Obstacle {
  enum class Remedy : uint8_t {
    none,         ///< But for training none of what it concerns, which settles the next two too.
    choosing,     ///< Naming the parameters.
    padding_row,  ///< Naming the row.
    freezing,     ///< Only freezing what is lost, which is no parameter.
    exporting,    ///< No flag does.
  };

  Values values;
  std::vector<std::string> lost;  ///< Parameters that are not in the file.
  std::string message;
  Remedy remedy = Remedy::none;
};

struct Findings {
  /// A reader of a tensor that was merged with an equal one. It needs a copy of its own.
  struct Split {
    Use use;
    std::string name;                  ///< Empty for a constant.
    std::vector<std::string> sources;  ///< What the copy counts as folded from.
  };
  struct DroppedBias {
    Node* node;
    std::string name;
  };
  struct Padding {
    Node* lookup;
    int64_t row;
  };
  /// Of attention's weights. The reader is an idle Dropout, or else the product after it.
  struct LostDropout {
    Use reader;
    double ratio;
  };
  struct Smoothing {
    Node* cross_entropy;
    double amount;
  };
  /// `max(x, axis)`, whose gradient goes to one element.
  struct Pick {
    Node* reduction;
    int64_t axis;
  };

  // What the model itself must get back.
  std::vector<Split> splits;
  std::vector<DroppedBias> biases;
  std::vector<Node*> training_norms;
  std::vector<LostDropout> dropouts;
  std::vector<Smoothing> smoothings;

  // What only gradients show.
  std::vector<Use> detached;
  std::vector<Padding> paddings;
  std::vector<Pick> picks;
  std::vector<Node*> clamps;  ///< Each Max or Min that passes no gradient at its bound.
  std::vector<TiedWeight> ties;
  /// What is known to be trained in PyTorch, and what is known not to be.
  std::unordered_set<const Value*> parameters, constants;

  std::vector<Obstacle> obstacles;
};

/// With `as_exported`, only what any ONNX model shows: statistics, masks and transposed copies.
Findings examine_export(const Graph& graph, bool as_exported);
/// Its parts.
void examine_dynamo_calls(const Graph& graph, const ModuleSignature& module, Findings& findings);
void examine_dynamo_arguments(const Graph& graph, Findings& findings);
void examine_dynamo_weights(const Graph& graph, const ModuleSignature& module, Findings& findings);
void examine_torchscript(const Graph& graph, Findings& findings);

/// Whether it is a softmax, perhaps cast or cleared of NaNs.
bool is_attention_weights(const Value& value);

/// Lets no gradient pass where PyTorch's would not: through `detach`, into a padding row, at a
/// clamp's bound, or into a root at zero.
void cut_gradients(Graph& graph, const Findings& findings);
/// Throws if that would close a cycle.
void point(Graph& graph, Use use, Value* value);

/// Rewrites lose an exporter's records, and take a weight of one element for a constant.
class RecordsAtRisk {
 public:
  explicit RecordsAtRisk(const Graph& before);
  /// Marks the graph if it can no longer be trained rightly.
  void note_losses(Graph& rewritten) const;

 private:
  std::string in_need_;                    // A tensor that needs the records, if any does.
  std::map<std::string, size_t> readers_;  // Of each weight of one element.
};

inline constexpr const char* kDynamoAdvice = "export with optimize=False";
inline constexpr const char* kTorchScriptAdvice = "export with do_constant_folding=False";

}  // namespace solder::passes
