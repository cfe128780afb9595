#include "near_ties.h"

#include <algorithm>

#include "compare.h"
#include "solder/ir/builder.h"
#include "solder/ir/op_attributes.h"

namespace solder {
namespace {

bool is_ranking(const Node& node) {
  return node.is("ArgMax") || node.is("ArgMin") || node.is("TopK");
}

/// Null unless the node chooses among floats.
Value* choice_of(const Node& node) {
  const bool compares =
      node.def() && (node.op().starts_with("Greater") || node.op().starts_with("Less"));
  if ((!compares && !is_ranking(node)) || !is_float(node.input(0)->dtype())) return nullptr;
  return node.output(node.is("TopK") ? 1 : 0);
}

/// How much worse, by the node's own scores, each element of `other` is than its own choice.
Expr regret(Builder& builder, const Node& node, Expr other) {
  const Expr scores = builder(node.input(0));
  const Expr own = builder(choice_of(node));
  if (!is_ranking(node))
    return where(emit("Equal", {own, other}), scores.scalar(0), scores - builder(node.input(1)));
  const int64_t axis = node.attributes().as<attr::Axis>().axis;
  const bool keeps_axis = node.is("TopK") || node.attributes().as<attr::ArgExtremum>().keepdims;
  const auto scores_at = [&](Expr places) {
    return emit("GatherElements", {scores, keeps_axis ? places : unsqueeze(places, {axis})},
                {{"axis", axis}});
  };
  return scores_at(own) - scores_at(other);
}

std::string probe_name(const char* kind, size_t index) { return str("solder {} {}", kind, index); }

class Deferring final : public Runner {
 public:
  Deferring(std::unique_ptr<Runner> leader, std::unique_ptr<Runner> follower, size_t count,
            const Tolerance& tolerance)
      : leader_(std::move(leader)),
        follower_(std::move(follower)),
        count_(count),
        tolerance_(tolerance) {}

  Tensors step(int step, const Tensors& inputs) override {
    const Tensors choices = leader_->step(step, inputs);
    Tensors given = inputs;
    for (size_t i = 0; i < count_; ++i)
      given[probe_name("choice", i)] = choices.at(probe_name("choice", i));
    Tensors outputs = follower_->step(step, given);
    for (size_t i = 0; i < count_; ++i) {
      const double scale = largest_finite(outputs.extract(probe_name("scores", i)).mapped());
      const Tensor regrets = outputs.extract(probe_name("regret", i)).mapped();
      const Tensor none(regrets.dtype(), regrets.sizes());
      const Tolerance allowed{0, tolerance_.relative * scale + tolerance_.absolute};
      if (!compare({{"", none}}, {{"", regrets}}, allowed).agrees()) fail("it is no near tie");
    }
    return outputs;
  }

 private:
  std::unique_ptr<Runner> leader_, follower_;
  size_t count_;
  Tolerance tolerance_;
};

}  // namespace

std::unique_ptr<Runner> defer_on_near_ties(const Graph& original, const Graph& changed,
                                           const std::shared_ptr<Device>& device, uint64_t seed,
                                           const Tolerance& tolerance) {
  Graph leader = changed;
  Graph follower = original;
  Builder builder(follower);
  size_t count = 0;
  for (const Node* node : follower.nodes()) {
    Value* own = choice_of(*node);
    if (!own || own->name().empty()) continue;
    Value* theirs = leader.find(own->name());
    if (!theirs || theirs->dtype() != own->dtype()) continue;
    leader.add_output(probe_name("choice", count), theirs);
    Value* given = follower.add_input(probe_name("choice", count), own->type());
    follower.replace_all_uses(own, given);
    follower.add_output(probe_name("scores", count), node->input(0));
    follower.add_output(probe_name("regret", count++),
                        regret(builder, *node, builder(given)).value());
  }
  if (count == 0) return nullptr;
  return std::make_unique<Deferring>(own_runner(leader, device, seed),
                                     own_runner(follower, device, seed), count, tolerance);
}

}  // namespace solder
