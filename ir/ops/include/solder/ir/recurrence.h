#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "solder/ir/op.h"

namespace solder {

/// The attributes of the op that LSTM, GRU, RNN and their gradients decompose into: a body that
/// runs once for each place along the first axis of some sequences. In a file it is a Scan.
///
/// Its inputs, and the body's, are the states [batch, n], the sequences [length, batch, n], of
/// which the body sees one slice, and then matrices that stay fixed. Its outputs are the last
/// states, and then new sequences. The body has maps, Splits, Concats, and Gemms by a fixed matrix.
struct Recurrence {
  std::shared_ptr<const Graph> body;
  int64_t states = 0, sequences = 0;
  bool reverse = false;  ///< It reads and writes the sequences from their ends.

  void each(auto field) {
    field.required("body", body);
    field.required("states", states);
    field.required("sequences", sequences);
    field.required("reverse", reverse);
  }
};

namespace attr {

/// Of LSTM, GRU and RNN. Each has only some of them, so none is among an op's defaults.
struct Recurrent {
  std::string direction = "forward";
  std::optional<int64_t> hidden_size;
  bool layout = false;  ///< The batch comes first.
  std::optional<float> clip;
  std::optional<std::string> activations;  ///< With commas between them.
  std::vector<float> activation_alpha, activation_beta;
  bool input_forget = false, linear_before_reset = false;

  int64_t directions() const { return direction == "bidirectional" ? 2 : 1; }
  void each(auto field) {
    field("direction", direction);
    field("hidden_size", hidden_size);
    field("layout", layout);
    field("clip", clip);
    field("activations", activations);
    field("activation_alpha", activation_alpha);
    field("activation_beta", activation_beta);
    field("input_forget", input_forget);
    field("linear_before_reset", linear_before_reset);
  }
};

}  // namespace attr

/// The operands of LSTM. GRU and RNN have those up to `initial_h`.
struct RecurrentInput {
  enum Slot : uint8_t { x, w, r, b, lengths, initial_h, initial_c, peepholes };
};

inline bool is_recurrent(const OpDef& def) {
  return def.name == "LSTM" || def.name == "GRU" || def.name == "RNN";
}
inline bool is_recurrent(const Node& node) { return node.def() && is_recurrent(*node.def()); }

}  // namespace solder
