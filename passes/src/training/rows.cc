#include "training/rows.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"
#include "solder/ir/recurrence.h"

namespace solder::passes {
namespace {

using Kind = Trait::Kind;

bool is_listed(const std::vector<size_t>& slots, size_t slot) {
  return std::ranges::count(slots, slot) > 0;
}

std::vector<Node*> nodes_before(const Graph& graph, const Value& loss) {
  std::unordered_set<const Node*> needed{loss.producer()};
  std::vector<Node*> nodes = graph.nodes();
  for (const Node* node : std::views::reverse(nodes)) {
    for (const Value* input : needed.contains(node) ? node->inputs() : Values()) {
      if (input) needed.insert(input->producer());
    }
  }
  std::erase_if(nodes, [&](const Node* node) { return !needed.contains(node); });
  return nodes;
}

/// The one size that an integer is, even as the product of a shape.
std::optional<Dim> number_in(const Value& value) {
  const Node* node = value.producer();
  const bool is_product = node && node->is("ReduceProd");
  const std::optional<Shape>& contents = (is_product ? *node->input(0) : value).type().contents;
  if (!contents || (contents->size() != 1 && !is_product)) return std::nullopt;
  return product(*contents);
}

class RowTracer {
 public:
  RowTracer(const Graph& graph, RowAnalysis& found) : graph_(graph), found_(found) {}

  void run(const Value& loss, const Values& batched) {
    for (const Value* input : graph_.inputs()) traits_[input].varies = input->stored() != nullptr;
    for (const Value* input : batched) traits_[input] = {Kind::rows};
    for (Node* node : nodes_before(graph_, loss)) {
      const Trait trait = trace(*node);
      for (const Value* output : node->outputs()) {
        if (output) traits_[output] = trait;
      }
      // Its sequence has an axis for the directions before the rows.
      if (is_recurrent(*node) && node->output() && trait.place.axis > 0)
        ++traits_[node->output()].place.axis;
      if (!found_.mixing) ++found_.reach;
    }
    found_.loss = traits_[&loss];
    if (found_.loss.kind == Kind::rows && found_.sizes.rows() == 1) {
      found_.loss = {.kind = Kind::sum, .divisors = {nullptr}};
      found_.nonlinear = loss.producer();  // Nothing tells a sum of one row from its mean.
    }
  }

 private:
  const Trait& of(const Node& node, size_t i) {
    static const Trait kAbsent;
    const bool is_read = node.input(i) && !(node.def() && is_listed(node.def()->type_inputs, i));
    return is_read ? traits_[node.input(i)] : kAbsent;
  }
  bool reads(const Node& node, Kind kind) {
    return std::ranges::any_of(std::views::iota(size_t{0}, node.inputs().size()),
                               [&](size_t i) { return of(node, i).kind == kind; });
  }

  Trait trace(Node& node) {
    Trait trait{.varies = node.def() && !is_pure(node)};
    for (size_t i = 0; i < node.inputs().size(); ++i) {
      trait.varies |= of(node, i).varies;
      trait.has_count |= of(node, i).has_count;
    }
    if (node.is("Shape") || node.is("Size")) {
      if (traits_[node.input(0)].kind == Kind::rows) trait.kind = kind_of_sizes(*node.output());
      return trait;
    }
    if (reads(node, Kind::rows)) return with_rows(node, trait);
    if (reads(node, Kind::sum)) return with_sums(node, trait);
    if (reads(node, Kind::size)) return with_sizes(node, trait);
    return trait;
  }

  Kind kind_of_sizes(const Value& value) const {
    const std::optional<Shape>& contents = value.type().contents;
    const auto depends = [&](const Dim& size) { return found_.sizes.depends(size); };
    return contents && std::ranges::none_of(*contents, depends) ? Kind::shared : Kind::size;
  }

  /// It goes on as if the rows were still the first axis, to find what else it can.
  Trait mixed(const Node& node, Trait trait) {
    if (!found_.mixing) found_.mixing = &node;
    const Value* result = node.output();
    trait.kind =
        result && result->type().shape && result->type().rank() > 0 ? Kind::rows : Kind::sum;
    trait.place = {};
    return trait;
  }

  Trait as_count(Node& node) {
    found_.counts.push_back(node.output());
    return {.has_count = true};
  }

  Trait with_sizes(Node& node, Trait trait) {
    const Value* result = node.output();
    if (!node.def() || !result) return mixed(node, trait);
    if (node.is("Cast") && is_float(result->dtype())) {
      const std::optional<Dim> number = number_in(*node.input(0));
      return number && found_.sizes.is_proportional(*number) ? as_count(node) : mixed(node, trait);
    }
    const bool shapes = std::ranges::any_of(
        node.def()->static_inputs, [&](size_t i) { return of(node, i).kind == Kind::size; });
    if (!shapes) {
      trait.kind = kind_of_sizes(*result);
      return is_float(result->dtype()) ? mixed(node, trait) : trait;
    }
    const std::optional<int64_t> axis = only_axis_with_rows(*result);
    if (!axis ||
        !(node.is("ConstantOfShape") || node.is("Expand") || node.is("Tile") || node.is("Range")))
      return mixed(node, trait);
    trait.kind = Kind::rows;
    trait.place = {.axis = *axis, .is_index = node.is("Range")};
    return trait;
  }

  std::optional<int64_t> only_axis_with_rows(const Value& value) const {
    const Shape dims = value.type().shape.value_or(Shape());
    const auto depends = [&](const Dim& size) { return found_.sizes.depends(size); };
    if (std::ranges::count_if(dims, depends) != 1) return std::nullopt;
    return std::ranges::find_if(dims, depends) - dims.begin();
  }

  Trait with_rows(Node& node, Trait trait) {
    RowPlaces places;
    for (size_t i = 0; i < node.inputs().size(); ++i) {
      const Trait& operand = of(node, i);
      const bool is_shape = node.def() && is_listed(node.def()->static_inputs, i);
      if (operand.kind == Kind::sum || (operand.kind == Kind::size && !is_shape))
        return mixed(node, trait);
      places.push_back(operand.kind == Kind::rows ? &operand.place : nullptr);
    }
    if (is_recurrent(node)) return over_time(node, places, trait);
    if (adds_rows(node, places)) return over_rows(node, trait);
    const std::optional<RowPlace> place =
        place_after(node, places, found_.sizes, graph_.registry());
    // How many elements these choose must be known before the weights are.
    const bool chooses = node.is("NonZero") || node.is("Compress");
    if (!place || (chooses && of(node, node.inputs().size() - 1).varies)) return mixed(node, trait);

    const Dim& size = node.output()->type().dim(place->axis);
    RowSizes& sizes = found_.sizes;
    if (chooses || !sizes.is_plain(size)) sizes.include(size);
    if (!sizes.is_fixed() && sizes.is_plain(size) &&
        only_axis_with_rows(*node.output()) != place->axis)
      return mixed(node, trait);
    trait.kind = Kind::rows;
    trait.place = *place;
    return trait;
  }

  /// The place is that of the last states.
  Trait over_time(const Node& node, const RowPlaces& places, Trait trait) {
    using In = RecurrentInput;
    const int64_t batch_axis = node.attributes().as<attr::Recurrent>().layout ? 0 : 1;
    if (!places[In::x]) return mixed(node, trait);
    for (size_t i = 0; i < places.size(); ++i) {
      const bool has_batch = i == In::x || i == In::initial_h || i == In::initial_c;
      if (places[i] && (!(has_batch || i == In::lengths) || places[i]->is_index ||
                        !lines_up(*places[i], {has_batch ? batch_axis : 0, places[In::x]->outer})))
        return mixed(node, trait);
    }
    trait.kind = Kind::rows;
    trait.place = *places[In::x];
    return trait;
  }

  static bool adds_rows(const Node& node, const RowPlaces& places) {
    if (!places[0] || places[0]->is_index) return false;
    if (node.is("SoftmaxCrossEntropyLoss")) {
      return node.attributes().as<attr::CrossEntropy>().reduction != "none" &&
             places[0]->axis == 0 && places[1] && lines_up(*places[0], *places[1]) &&
             !node.output(1);
    }
    if (!node.is("ReduceSum") && !node.is("ReduceMean") && !node.is("ReduceSumSquare") &&
        !node.is("ReduceL1"))
      return false;
    const std::optional<Slots> reduced = reduced_axes(signature_of(node));
    return reduced && (*reduced)[places[0]->axis];
  }

  Trait over_rows(Node& node, Trait trait) {
    const bool is_mean =
        node.is("ReduceMean") || node.attributes().get_or<std::string>("reduction", "") == "mean";
    const bool is_of_data = !trait.varies && !trait.has_count;
    if (is_mean) found_.means.emplace_back(&node, is_of_data);
    if (is_of_data) return is_mean ? Trait{.has_count = true} : as_count(node);
    trait.kind = Kind::sum;
    trait.divisors = {is_mean ? node.output() : nullptr};
    trait.is_irregular = trait.has_count;
    const Node* before = node.input(0)->producer();
    if (!is_mean && before && (before->is("Mul") || before->is("Div")) &&
        std::ranges::any_of(before->inputs(), [](Value* x) { return x->scalar().has_value(); }))
      trait.scaled_by = before;
    return trait;
  }

  Trait with_sums(Node& node, Trait trait) {
    trait.kind = Kind::sum;
    std::vector<size_t> others;
    for (size_t i = 0; i < node.inputs().size(); ++i) {
      const Trait& term = of(node, i);
      if (term.kind == Kind::size) return mixed(node, trait);
      if (term.kind == Kind::shared) others.push_back(i);
      for (const Value* divisor : term.divisors) {
        if (std::ranges::count(trait.divisors, divisor) == 0) trait.divisors.push_back(divisor);
      }
      trait.has_shared_term |= term.has_shared_term;
      trait.is_irregular |= term.is_irregular;
      if (term.scaled_by) trait.scaled_by = term.scaled_by;
    }
    if (node.is("Add") || node.is("Sub") || node.is("Sum") || node.is("Mean") ||
        node.is("Concat") || (node.is("Where") && of(node, 0).kind == Kind::shared)) {
      for (const size_t i : others) {
        trait.is_irregular |= of(node, i).has_count;
        if (node.is("Where") && i == 0) continue;
        trait.has_shared_term = true;
        found_.shared_terms.push_back({&node, i});
      }
    } else if (others.size() == 1 && (node.is("Mul") || (node.is("Div") && others[0] == 1))) {
      scale(node, others[0], trait);
    } else if (!is_linear_in_first(node) || others.size() + 1 != node.inputs().size() ||
               of(node, 0).kind != Kind::sum) {
      // One with no name is Solder's own, and would tell the user nothing.
      if (!found_.nonlinear || found_.nonlinear->name().empty()) found_.nonlinear = &node;
    }
    return trait;
  }

  static bool is_linear_in_first(const Node& node) {
    return (node.def() && node.def()->is_view) || node.is("Neg") || node.is("ReduceSum") ||
           node.is("ReduceMean") || node.is("Transpose") || node.is("Gather") || node.is("Slice") ||
           node.is("Detach") || (node.is("Cast") && is_float(node.output()->dtype()));
  }

  void scale(const Node& node, size_t factor, Trait& trait) {
    const bool is_bare = std::ranges::count(trait.divisors, nullptr) > 0;
    if (!of(node, factor).has_count) {
      if (is_bare) trait.scaled_by = &node;
      return;
    }
    const Value* count = node.is("Div") ? count_behind(node.input(factor)) : nullptr;
    trait.is_irregular |= !count || trait.divisors.size() > 1 || !is_bare || trait.has_shared_term;
    trait.divisors = {count ? count : node.input(factor)};
    trait.scaled_by = nullptr;
  }

  /// Behind casts, and a floor that only keeps it from 0. Null if it is more than that.
  const Value* count_behind(const Value* value) const {
    if (std::ranges::count(found_.counts, value) > 0)
      return value->type().is_static() && product(value->type().dims()) == 1 ? value : nullptr;
    const Node* node = value->producer();
    if (!node || !node->def()) return nullptr;
    const bool is_floor = (node->is("Max") || node->is("Clip")) && node->inputs().size() == 2 &&
                          node->input(1)->scalar().value_or(2) <= 1;
    return is_floor || node->is("Cast") || node->def()->is_view ? count_behind(node->input(0))
                                                                : nullptr;
  }

  const Graph& graph_;
  RowAnalysis& found_;
  std::unordered_map<const Value*, Trait> traits_;
};

}  // namespace

RowAnalysis::RowAnalysis(const Graph& graph, const Value& loss, const Values& batched)
    : sizes(batched) {
  RowTracer(graph, *this).run(loss, batched);
}

void RowAnalysis::require_joinable(const std::string& loss_name) const {
  const auto refuse = [&](const std::string& why, const char* advice) {
    fail(
        "the loss '{}' cannot be joined from parts of a batch, as --accumulate, several processes "
        "and --eval on more than one batch need: {}; {}",
        loss_name, why, advice);
  };
  constexpr const char* kWhole = "take each batch whole, and evaluate on no more rows than it has";
  constexpr const char* kDynamic = "export with a dynamic batch axis";
  if (mixing)
    refuse(str("{} may compare rows with each other", *mixing),
           sizes.is_fixed() ? kDynamic : kWhole);
  if (nonlinear) {
    refuse(str("{} is no sum or mean over the rows", *nonlinear),
           sizes.rows() == 1 ? kDynamic : kWhole);
  }
  if (sizes.is_fixed() && loss.scaled_by)
    refuse(str("{} may rely on the batch's size", *loss.scaled_by), kDynamic);
}

}  // namespace solder::passes
