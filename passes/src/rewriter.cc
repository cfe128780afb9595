// The legality rules of the forward half, and the commit of both halves.
#include "solder/passes/rewriter.h"

#include <ranges>

#include "solder/ir/op.h"
#include "transaction.h"

namespace solder {
namespace {

std::vector<Node*> producers_first(std::span<Node* const> nodes) {
  std::vector<Node*> order;
  const std::function<void(Node*)> visit = [&](Node* node) {
    if (std::ranges::count(nodes, node) == 0 || std::ranges::count(order, node) > 0) return;
    for (const Value* input : node->inputs()) {
      if (input) visit(input->producer());
    }
    order.push_back(node);
  };
  std::ranges::for_each(nodes, visit);
  return order;
}

/// The first use of `value` that outlives the rewrite.
const Use* outside_use(const Transaction& t, const Value& value) {
  const auto uses = value.uses();
  const auto found =
      std::ranges::find_if(uses, [&](const Use& use) { return !t.is_doomed(use.node); });
  return found == uses.end() ? nullptr : &*found;
}

void require_no_outside_use(const Transaction& t, const Value& value) {
  if (const Use* use = outside_use(t, value)) {
    if (use->node) fail("{} is also read by {}", value, *use->node);
    fail("{} is also a graph output", value);
  }
}

void check_reads(const Transaction& t) {
  const auto check = [&](const Value* value) {
    if (!value || value->constant() || std::ranges::count(t.builder.added(), value->producer()) > 0)
      return;
    if (t.is_inner(value)) fail("the replacement would read {}, which it replaces", *value);
    const auto reads = [&](const Node* node) {
      return std::ranges::count(node->inputs(), value) > 0;
    };
    if (std::ranges::none_of(t.matched, reads))
      fail("the replacement reads {}, which the match does not", *value);
  };
  for (const Node* node : t.builder.added()) std::ranges::for_each(node->inputs(), check);
  for (const auto& [old, value] : t.replaced) check(value);
}

/// An inner value that others read declines the rewrite, unless it is cheap to give them a copy.
void serve_outside_readers(Transaction& t) {
  for (const Node* node : t.matched) {
    const auto is_inner = [&](const Value* input) { return input && t.is_inner(input); };
    const bool is_cheap = node->def()->moves_data && node->outputs().size() == 1 &&
                          std::ranges::none_of(node->inputs(), is_inner);
    for (Value* output : node->outputs()) {
      if (!output || t.replacement(output) || !outside_use(t, *output)) continue;
      if (!is_cheap) require_no_outside_use(t, *output);
      t.replaced.emplace_back(output, t.builder.add(node->spec())[0].value());
    }
  }
}

bool is_verbatim_copy(const Value& old, const Value& value) {
  const Node* a = old.producer();
  const Node* b = value.producer();
  return b && a->def() == b->def() && a->inputs() == b->inputs() &&
         a->attributes() == b->attributes() && old.slot() == value.slot();
}

void check_types(const Transaction& t) {
  for (const auto& [old, value] : t.replaced) {
    if (is_verbatim_copy(*old, *value)) {
      t.builder.graph().set_type(value, old->type());
    } else if (!provably_same(old->type(), value->type())) {
      fail("{} is {}, and its replacement {} is not known to be the same", *old, old->type(),
           value->type());
    }
  }
}

Ints streams_of(const std::vector<Node*>& nodes) {
  Ints streams;
  for (const Node* node : nodes) {
    for (const std::string& name : stream_attributes(*node))
      streams.push_back(node->attributes().integer(name));
  }
  std::ranges::sort(streams);
  return streams;
}

/// Points every outside reader at the new values, or leaves all as they were.
void switch_readers(const Transaction& t) {
  Graph& graph = t.builder.graph();
  std::vector<std::pair<Use, Value*>> switched;
  try {
    for (const auto& [old, value] : t.replaced) {
      for (const Use& use : std::vector(old->uses().begin(), old->uses().end())) {
        if (t.is_doomed(use.node)) continue;
        if (!graph.redirect(use, value)) fail("it would close a cycle through {}", *use.node);
        switched.emplace_back(use, old);
      }
    }
    for (const Node* node : t.doomed) {
      for (const Value* output : node->outputs()) {
        if (output) require_no_outside_use(t, *output);
      }
    }
  } catch (const Error&) {
    for (const auto& [use, old] : std::views::reverse(switched))
      static_cast<void>(graph.redirect(use, old));
    throw;
  }
}

/// The new nodes and values take the places and names of the old ones.
void inherit(const Transaction& t, const Node& root, size_t forward_count) {
  Graph& graph = t.builder.graph();
  const std::vector<Node*>& added = t.builder.added();
  for (size_t i = 0; i < added.size(); ++i) {
    graph.place_at(added[i], i < forward_count ? root : *t.doomed[t.matched.size()]);
  }
  for (const auto& [old, value] : t.replaced) {
    Node* producer = value->producer();
    if (!value->name().empty() || std::ranges::count(added, producer) == 0) continue;
    graph.rename(value, old->name());
    graph.set_carried(value, old->carried());
    if (producer->name().empty()) graph.rename(producer, old->producer()->name());
  }
}

void erase_all(Graph& graph, const std::vector<Node*>& nodes) {
  for (const std::vector<Node*> order = producers_first(nodes);
       Node* node : std::views::reverse(order)) {
    graph.erase(node);
  }
}

}  // namespace

std::optional<std::string> try_rewrite(Graph& graph, std::span<Node* const> matched,
                                       const std::function<Rewrite(Builder&)>& propose,
                                       std::string_view rule) {
  Builder builder(graph);
  Transaction t{builder, producers_first(matched)};
  t.doomed = t.matched;
  try {
    for (const Node* node : matched) {
      if (!node->def()) fail("{} is not understood", *node);
    }
    const Rewrite proposal = propose(builder);
    if (proposal.replacements.empty()) throw Error(proposal.reason);
    for (const auto& [given, value] : proposal.replacements) {
      Value* old = given ? given : matched.front()->output();
      if (!old || !t.is_inner(old) || !value)
        fail("the rule replaces a value that it did not match, or gives none");
      t.replaced.emplace_back(old, value.value());
    }
    check_reads(t);
    claim_twins(t);
    serve_outside_readers(t);
    check_types(t);
    if (streams_of(t.matched) != streams_of(builder.added()))
      fail("it would change the random draws");

    const size_t forward_count = builder.added().size();
    rewrite_backward(t);
    for (const Node* node : t.doomed) {
      if (node->is_kept()) fail("{} is kept", *node);
    }
    switch_readers(t);
    inherit(t, *matched.front(), forward_count);
  } catch (const Error& reason) {
    erase_all(graph, builder.added());
    return reason.what();
  }
  graph.announce({rule, t.doomed, builder.added(), t.replaced});
  erase_all(graph, t.doomed);
  return std::nullopt;
}

}  // namespace solder
