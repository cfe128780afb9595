// The backward half of a rewrite. The twins of the match must be exactly its gradient; they are
// then replaced by differentiating the replacement.
#include <unordered_set>

#include "solder/ir/gradient.h"
#include "transaction.h"

namespace solder {
namespace {

/// Whether `node` adds terms without broadcasting any.
bool is_flat_sum(const Node* node) {
  return node && node->is("Sum") && std::ranges::all_of(node->inputs(), [&](const Value* term) {
           return provably_same(term->type(), node->output()->type());
         });
}

/// The node that is the only use of `value`, or null.
Node* only_reader(const Value* value) {
  return value->uses().size() == 1 ? value->uses()[0].node : nullptr;
}

class BackwardRewrite {
 public:
  explicit BackwardRewrite(Transaction& transaction) : t_(transaction) {}

  void run() {
    collect_own_terms();
    check_every_term_is_there();
    for (const Node* node : t_.matched) {
      for (Value* output : node->outputs()) {
        if (output) pass_on_incoming_terms(*node, output);
      }
    }
    backpropagate(t_.builder, std::vector(t_.builder.added()), sources_, terms_);
    for (Value* source : sources_) swap_terms(source);
  }

 private:
  static const Node* twin(const Node& node) {
    const std::vector<Node*> twins = twins_of(node);
    return twins.empty() ? nullptr : twins[0];
  }

  void collect_own_terms() {
    for (const Node* node : t_.matched) {
      const Node* grad = twin(*node);
      for (size_t i = 0; grad && i < node->inputs().size(); ++i) {
        Value* x = node->input(i);
        if (!grad->output(i)) continue;
        if (!x || !carries_gradient(*node, i))
          fail("{} gives a gradient that does not exist", *grad);
        if (own_[x].empty() && !t_.is_inner(x)) sources_.push_back(x);
        own_[x].push_back(grad->output(i));
      }
    }
  }

  /// The replacement's gradient will cover every path from a source. If the twins left one out,
  /// its term is accounted for elsewhere, and would then count twice.
  void check_every_term_is_there() const {
    std::unordered_set<const Value*> varying(sources_.begin(), sources_.end());
    for (const Node* node : t_.matched) {
      const Node* grad = twin(*node);
      for (size_t i = 0; i < node->inputs().size(); ++i) {
        if (!varying.contains(node->input(i)) || !carries_gradient(*node, i)) continue;
        if (grad && !grad->output(i)) fail("{} gives no gradient for {}", *grad, *node->input(i));
        varying.insert(node->outputs().begin(), node->outputs().end());
      }
    }
  }

  /// What reaches `value` from outside is its terms, less the match's own.
  void pass_on_incoming_terms(const Node& producer, Value* value) {
    const Node* grad = twin(producer);
    Value* total = grad ? grad->input(GradLayout::dy(value->slot())) : nullptr;
    const Values& own = own_[value];
    const bool is_sum = total && only_reader(total) && is_flat_sum(total->producer());
    const std::optional<Exprs> terms = other_terms(total, is_sum, own);
    if (!terms || !std::ranges::all_of(own, only_reader))
      fail("the gradient of {} is also read elsewhere", *value);
    if (terms->empty()) return;
    Value* heir = t_.replacement(value);
    if (!heir) fail("{} also gets a gradient from elsewhere", *value);
    std::ranges::copy(*terms, std::back_inserter(terms_[heir]));
  }

  /// Other readers of `source` keep their terms in its sum.
  void swap_terms(Value* source) {
    const Values& own = own_[source];
    const std::vector<Node*> sums = sums_above(own[0]);
    const auto holds_all = [&](const Node* sum) {
      return std::ranges::all_of(
          own, [&](const Value* x) { return std::ranges::count(sums_above(x), sum) > 0; });
    };
    const auto sum = std::ranges::find_if(sums, holds_all);
    Value* total = sum == sums.end() ? own[0] : (*sum)->output();
    std::optional<Exprs> terms = other_terms(total, sum != sums.end(), own);
    if (!terms) fail("a part of the gradient of {} is read on its own", *source);
    std::ranges::copy(terms_[source], std::back_inserter(*terms));
    t_.replaced.emplace_back(total, sum_terms(*terms, t_.builder(source)).value());
  }

  /// The sum that alone reads a term, the one that alone reads that, and so on, as far as
  /// `sum_terms` nests them.
  std::vector<Node*> sums_above(const Value* term) const {
    constexpr size_t kDeepest = 5;
    std::vector<Node*> sums;
    for (Node* sum = only_reader(term);
         sums.size() < kDeepest && is_flat_sum(sum) && !t_.is_doomed(sum);
         sum = only_reader(sum->output()))
      sums.push_back(sum);
    return sums;
  }

  /// The terms of `total`, which may be null, less `own`. Empty unless it has them all. The sums
  /// that lead from them to `total` are doomed.
  std::optional<Exprs> other_terms(Value* total, bool is_sum, const Values& own) {
    if (!is_sum) {
      if (own.empty()) return total ? Exprs{t_.builder(total)} : Exprs();
      return own == Values{total} ? std::optional(Exprs()) : std::nullopt;
    }
    std::unordered_set<const Node*> opened;
    for (const Value* term : own) {
      const std::vector<Node*> sums = sums_above(term);
      const auto top = std::ranges::find(sums, total->producer());
      if (top == sums.end()) return std::nullopt;
      opened.insert(sums.begin(), top);
    }
    return open(*total->producer(), opened, own);
  }

  Exprs open(Node& sum, const std::unordered_set<const Node*>& inner, const Values& own) {
    t_.doomed.push_back(&sum);
    Exprs terms;
    for (Value* term : sum.inputs()) {
      if (inner.contains(term->producer())) {
        const Exprs left = open(*term->producer(), inner, own);
        if (!left.empty()) terms.push_back(sum_terms(left, left[0]));
      } else if (std::ranges::count(own, term) == 0) {
        terms.push_back(t_.builder(term));
      }
    }
    return terms;
  }

  Transaction& t_;
  Values sources_;                                // The match's inputs that get a gradient.
  std::unordered_map<const Value*, Values> own_;  // The terms that the twins give.
  GradientTerms terms_;                           // Of the replacement.
};

}  // namespace

void claim_twins(Transaction& transaction) {
  for (const Node* node : transaction.matched) {
    const std::vector<Node*> twins = twins_of(*node);
    if (twins.empty()) continue;
    if (twins.size() > 1) fail("{} is differentiated more than once", *node);
    if (!mirrors(*twins[0], *node)) fail("{} is not the gradient of {}", *twins[0], *node);
    transaction.doomed.push_back(twins[0]);
  }
}

void rewrite_backward(Transaction& transaction) {
  if (transaction.doomed.size() > transaction.matched.size()) BackwardRewrite(transaction).run();
}

}  // namespace solder
