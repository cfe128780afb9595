#pragma once

#include <memory>
#include <string>
#include <vector>

#include "solder/ir/builder.h"
#include "solder/runtime/collective.h"

namespace solder {

struct Step {
  std::unique_ptr<KernelContext> context;
  Kernel kernel;
  std::string origin;  ///< The node of the user's graph, for messages.
};

/// A graph for one set of input shapes, in which every node is a kernel of the device or a view.
/// Whatever constants and shapes decide has been computed, and composite ops decomposed.
class Lowered {
 public:
  /// One for each input: its type and, if an earlier attempt asked for it, its value.
  struct Argument {
    Type type;
    std::optional<Tensor> value;
  };

  /// Thrown if the values of these inputs decide a shape, an axis, a branch or a dropout's mode.
  struct InputsNeeded {
    std::vector<size_t> indices;
  };

  struct Settings {
    int64_t most_trips;
    Collective* collective;
    Shard shard;
  };

  Lowered(const Graph& source, const std::vector<Argument>& arguments, Device& device,
          const Settings& settings);

  /// For each input of the source, its value here.
  const Values& inputs() const { return inputs_; }
  /// For each output of the source. None shares its bytes with an input.
  const Values& outputs() const { return outputs_; }
  /// The `RandomState` before and after a step.
  const Value* random() const { return random_; }
  const Value* next_random() const { return next_random_; }
  std::vector<Step>& steps() { return steps_; }

  /// The value whose bytes `value` shares, which may be itself.
  static const Value* storage_of(const Value* value);

 private:
  std::optional<Exprs> lower(Builder& builder, const Node& node);
  std::optional<Exprs> choose_implementation(Builder& builder, const Node& node);
  Value* copy_of(Value* input);
  [[noreturn]] void ask_for_inputs_of(const Value* value) const;

  Device& device_;
  Settings settings_;
  Graph graph_;
  Values inputs_;
  Values outputs_;
  Value* random_ = nullptr;
  Value* next_random_ = nullptr;
  std::vector<Step> steps_;
  std::string origin_;
  size_t folded_bytes_ = 0;
};

}  // namespace solder
