#pragma once

#include <unordered_map>

#include "solder/ir/op.h"

// The ops of a plan's regions. None of them is ever in a file.

namespace solder {

/// A Fusion computes its body, whose inputs and outputs are its own.
struct Fusion {
  std::shared_ptr<const Graph> body;
  /// How many of the outputs each part has. Parts share no work, only launches.
  Ints parts;

  void each(auto field) {
    field.required("body", body);
    field.required("parts", parts);
  }
};

/// A Formula is a map with several results. Its body has only maps of scalars, so many nodes can
/// share one, and planning need not look into it for each.
struct Formula {
  std::shared_ptr<const Graph> body;

  void each(auto field) { field.required("body", body); }
};

/// An Ahead gives its input, which is a function of carried state. An output of the graph is that
/// function of the next state, so a step that follows another need not compute the input.
struct Ahead {
  int64_t output = 0;

  void each(auto field) { field.required("output", output); }
};

/// A body's values, with the types that its arguments give them.
class SizedBody {
 public:
  SizedBody(const Graph& body, std::span<Value* const> arguments);

  /// The counterpart of one of the body's values. It is a constant if that or its argument is.
  const Value& operator[](const Value& value) const;

 private:
  Graph graph_;
  std::unordered_map<const Value*, Value*> copies_;
};

/// FromPanels gives a weight [depth, columns], or its transpose, from [panels, depth, width]. The
/// last panel is filled up with zeros. A product reads the panels, and then the node never runs.
struct FromPanels {
  int64_t columns = 0;
  bool transposed = false;
  void each(auto field) {
    field("columns", columns);
    field("transposed", transposed);
  }
};

}  // namespace solder
