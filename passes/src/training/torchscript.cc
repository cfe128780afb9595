// The TorchScript exporter records nothing. It writes parameters and buffers alike, gives what it
// folded a made-up name, and leaves an Identity for each tensor that it merged with an equal one.
#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

#include "solder/ir/op_attributes.h"
#include "solder/ir/recurrence.h"
#include "training/findings.h"
#include "training/weights.h"

namespace solder::passes {
namespace {

using Remedy = Obstacle::Remedy;

/// `/body/fc/MatMul` is in `body` and `fc`.
std::vector<std::string> scopes_of(const Node& node) {
  std::vector<std::string> scopes;
  for (const auto part : std::views::split(node.name(), '/'))
    scopes.emplace_back(part.begin(), part.end());
  if (!scopes.empty()) scopes.pop_back();
  return scopes;
}

/// The second call of module `fc` is in the scope `fc_1`.
bool is_later_call(const Node& first, const Node& later) {
  const std::vector<std::string> scopes = scopes_of(first);
  return !scopes.empty() &&
         std::ranges::equal(scopes, scopes_of(later),
                            [](const auto& a, const auto& b) { return a == b || a == stem_of(b); });
}

const Node* first_reader(const Value& value) {
  const auto use = std::ranges::find_if(
      value.uses(), [](const Use& x) { return x.node && !x.node->is("Identity"); });
  return use == value.uses().end() ? nullptr : use->node;
}

enum class Kinship : uint8_t { same, equal, unknown };

/// Of a weight and what the exporter merged with it. A shared weight has one name, but each of its
/// uses is folded on its own.
Kinship kinship_of(const Value& weight, const Value& copy) {
  if (!is_anonymous(copy)) return Kinship::equal;
  const Node* first = first_reader(weight);
  const Node* later = first_reader(copy);
  if (!first || !later) return Kinship::same;
  const Value* bias = first->is("MatMul") ? bias_after(*first) : nullptr;
  const Value* later_bias = later->is("MatMul") ? bias_after(*later) : nullptr;
  const bool is_uniform = variety_of(*weight.stored(), 2) == 1;
  if (bias && bias == later_bias) return Kinship::same;
  if (bias && later_bias && bias->stored() && later_bias->producer() &&
      later_bias->producer()->input(0) == bias && variety_of(*bias->stored(), 2) > 1)
    return Kinship::equal;  // A deep copy of the layer.
  if (!is_later_call(*first, *later)) return is_uniform ? Kinship::equal : Kinship::unknown;
  return is_uniform && scopes_of(*first) == scopes_of(*later) ? Kinship::unknown : Kinship::same;
}

void examine_copies(Value* weight, Findings& findings) {
  for (const Use& use : weight->uses()) {
    if (!use.node || !use.node->is("Identity") || use.node->name().starts_with('/')) continue;
    const Value& copy = *use.node->output();
    if (copy.uses().empty() || copy.is_output()) continue;
    const Kinship kinship = kinship_of(*weight, copy);
    if (kinship == Kinship::equal) findings.splits.push_back({use, copy.name()});
    if (kinship != Kinship::unknown) continue;
    findings.obstacles.push_back(
        {.values = {weight},
         .message = str("the exporter merged {} and {}, which are either tied or only equal; {}",
                        *weight, copy, kTorchScriptAdvice)});
  }
}

/// The scale or the shift of a group norm, which is spelled as an instance norm between reshapes.
bool follows_a_norm(const Node& node) {
  const Node* before = node.input(0)->producer();
  if (before && node.is("Add") && before->is("Mul")) return follows_a_norm(*before);
  before = before && before->is("Reshape") ? before->input(0)->producer() : nullptr;
  return before && before->is("InstanceNormalization") && (node.is("Mul") || node.is("Add"));
}

/// Whether its readers are those for which the exporter only transposes or reshapes a parameter.
bool is_rearranged(const Value& weight) {
  return std::ranges::all_of(weight.uses(), [](const Use& use) {
    const Node* node = use.node;
    return !node || node->is("Identity") || node->is("MatMul") || node->op() == "PRelu" ||
           (is_recurrent(*node) && use.index <= RecurrentInput::b) || node->is("Linear") ||
           (node->op().starts_with("Fused") && !node->is("FusedConvolution")) ||
           follows_a_norm(*node);
  });
}

std::optional<int64_t> row_of_zeros(const Value& table) {
  const Node* lookup = reader_of(table, "Gather");
  const Tensor& tensor = *table.stored();
  if (!lookup || lookup->input(0) != &table || lookup->attributes().as<attr::Axis>().axis != 0 ||
      tensor.sizes().size() != 2 || variety_of(tensor, 2) < 2)
    return std::nullopt;
  const int64_t width = tensor.sizes()[1];
  for (int64_t row = 0; row < tensor.sizes()[0]; ++row) {
    const auto is_zero = [&](int64_t i) { return tensor.at(i) == 0; };
    if (std::ranges::all_of(std::views::iota(row * width, (row + 1) * width), is_zero)) return row;
  }
  return std::nullopt;
}

/// Position 0 of a table of sines and cosines has as many zeros as ones.
bool is_sinusoidal(const Tensor& table) {
  const int64_t width = table.sizes().size() < 2 ? 0 : table.sizes().back();
  if (width < 4 || table.size() < 2 * width || variety_of(table, 3) < 3) return false;
  const auto count_of = [&](double number) {
    return std::ranges::count_if(std::views::iota(int64_t{0}, width),
                                 [&](int64_t i) { return table.at(i) == number; });
  };
  return count_of(0) == width / 2 && count_of(1) == width - width / 2;
}

/// An eighth or more, among its first elements.
bool has_many_zeros(const Tensor& tensor) {
  const auto first = std::views::iota(int64_t{0}, std::min<int64_t>(tensor.size(), 1 << 14));
  return 8 * std::ranges::count_if(first, [&](int64_t i) { return tensor.at(i) == 0; }) >=
         std::ssize(first);
}

/// The first elements of a matrix's row or column. Empty if they could recur by chance.
std::vector<double> start_of_line(const Tensor& matrix, size_t axis, int64_t line) {
  constexpr int64_t kLength = 6;
  if (matrix.sizes()[1 - axis] < kLength) return {};
  const int64_t width = matrix.sizes()[1];
  std::vector<double> start;
  for (int64_t i = 0; i < kLength; ++i) {
    const double element = matrix.at(axis == 0 ? line * width + i : i * width + line);
    if (std::isnan(element) || std::ranges::count(start, element) > 0) return {};
    start.push_back(element);
  }
  return start;
}

/// Where two slices of a parameter overlap, an edge of one lies in the other.
void find_overlaps(const Graph& graph, Findings& findings) {
  Values matrices = graph.sources();
  std::erase_if(matrices, [&](Value* x) {
    return !may_be_weight(*x) || x->stored()->sizes().size() != 2 || x->stored()->size() == 0 ||
           std::ranges::count(findings.ties, x, &TiedWeight::copy) > 0;
  });
  std::multimap<std::vector<double>, Value*> edges;
  for (Value* slice : matrices) {
    if (!slice->name().starts_with("onnx::")) continue;
    for (const size_t axis : {0, 1}) {
      for (const int64_t line : {int64_t{0}, slice->stored()->sizes()[axis] - 1})
        edges.emplace(start_of_line(*slice->stored(), axis, line), slice);
    }
  }
  edges.erase(std::vector<double>());
  for (Value* matrix : edges.empty() ? Values() : matrices) {
    const Ints& sizes = matrix->stored()->sizes();
    for (int64_t i = 0; i < sizes[0] + sizes[1]; ++i) {
      const size_t axis = i < sizes[0] ? 0 : 1;
      auto [edge, end] =
          edges.equal_range(start_of_line(*matrix->stored(), axis, axis ? i - sizes[0] : i));
      while (edge != end && edge->second == matrix) ++edge;
      if (edge == end) continue;
      findings.obstacles.push_back(
          {.values = {matrix, edge->second},
           .message = str("{} and {} seem to be overlapping parts of one parameter; {}", *matrix,
                          *edge->second, kTorchScriptAdvice)});
      break;
    }
  }
}

/// Why a named tensor may well be a buffer. Null if nothing suggests it.
const char* sign_of_a_buffer(const Value& value) {
  if (is_sinusoidal(*value.stored())) return "looks like a table of positions";
  const std::string own = value.name().substr(value.name().rfind('.') + 1);
  for (const std::string word : {"weight", "bias"}) {
    if (own.ends_with(word) || own.starts_with(word + "_ih") || own.starts_with(word + "_hh"))
      return nullptr;
  }
  if (value.stored()->sizes().empty()) return "is a scalar";
  if (variety_of(*value.stored(), 3) == 2 && has_many_zeros(*value.stored()))
    return "looks like a mask";
  const bool is_named_so =
      own == "pe" || std::ranges::any_of(std::array{"pos", "freq", "cos", "sin"}, [&](auto word) {
        return own.starts_with(word) || own.find(str("_{}", word)) != std::string::npos;
      });
  return is_named_so || reader_of(value, "Slice") || reader_of(value, "Gather")
             ? "looks like a table of positions"
             : nullptr;
}

/// A file that has been stripped of its names and records shows no more of a merge than this.
bool may_be_merged(const Value& weight) {
  const auto is_unscoped = [](const Use& use) {
    return use.node && !use.node->is("Identity") && !use.node->name().starts_with('/');
  };
  return std::ranges::count_if(weight.uses(), is_unscoped) > 1 && weight.stored()->size() > 1 &&
         variety_of(*weight.stored(), 2) == 1;
}

void examine_named(Value* weight, Findings& findings) {
  const auto ask = [&](Remedy remedy, std::string message) {
    findings.obstacles.push_back(
        {.values = {weight}, .message = std::move(message), .remedy = remedy});
  };
  if (const char* sign = sign_of_a_buffer(*weight)) {
    findings.parameters.insert(weight);
    ask(Remedy::choosing, str("{} {}, and the file does not say whether it is a parameter or a "
                              "buffer; --freeze it, or train it with --params '*'",
                              *weight, sign));
  }
  if (const std::optional<int64_t> row = row_of_zeros(*weight)) {
    ask(Remedy::padding_row,
        str("row {1} of {0} is zeros, as an embedding's padding_idx is, which the file does not "
            "record; give --padding-row {2}={1}, or {2}=none",
            *weight, *row, weight->name()));
  }
  if (may_be_merged(*weight)) {
    ask(Remedy::choosing, str("{} may be several parameters that were merged for being equal; "
                              "train the export as it came, or give --params '*' if it is shared",
                              *weight));
  }
}

}  // namespace

void examine_torchscript(const Graph& graph, Findings& findings) {
  find_overlaps(graph, findings);
  for (Value* weight : graph.sources()) {
    // A name with a slash is that of a Constant node, which a later tool has made an initializer.
    if (!may_be_weight(*weight) || weight->name().starts_with('/')) continue;
    examine_copies(weight, findings);
    if (findings.constants.contains(weight) || findings.parameters.contains(weight) ||
        is_folded_by_solder(*weight))
      continue;
    if (!is_anonymous(*weight)) {
      examine_named(weight, findings);
    } else if (!is_rearranged(*weight) ||
               (has_many_zeros(*weight->stored()) && variety_of(*weight->stored(), 3) > 2)) {
      const bool is_convolution = std::ranges::any_of(weight->uses(), [](const Use& use) {
        return use.node && use.node->op().find("Conv") != std::string::npos;
      });
      // A scalar is a parameter's only if it has the exporter's name for what it folded.
      if (weight->name().starts_with("onnx::")) findings.parameters.insert(weight);
      findings.obstacles.push_back(
          {.values = {weight},
           .message = str("{} {}, and would not train as in PyTorch; {}", *weight,
                          is_convolution ? "has a batch norm folded into it"
                                         : "was computed from tensors that are not in the file",
                          kTorchScriptAdvice)});
    }
  }
}

}  // namespace solder::passes
