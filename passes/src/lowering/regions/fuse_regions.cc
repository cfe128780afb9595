// Maps, index arithmetic and reductions -> Fusion. It knows no model and no pattern.
#include <algorithm>
#include <array>

#include "lowering/regions/bodies.h"
#include "lowering/regions/growth.h"
#include "lowering/sweep.h"

namespace solder::passes {
namespace {

/// The regions that one Fusion is made of. It takes the place of the last.
using Batch = std::vector<Unit*>;

class Batcher {
 public:
  Batcher(const Roles& roles, Units& units, const LoweringTarget& target)
      : roles_(roles),
        units_(units),
        is_generated_(target.regions == Regions::generated),
        batches_(is_generated_ && target.crosses_nodes),
        saves_memory_(target.saves_memory) {}

  /// In an order in which they can run.
  std::vector<Batch> run() && {
    std::vector<Unit*> all;
    for (Unit& unit : units_.all()) {
      if (!unit.members.empty()) all.push_back(&unit);
    }
    std::ranges::sort(all, {}, &Unit::order);
    const auto last = std::ranges::stable_partition(all, [&](Unit* x) { return !goes_last(*x); });
    std::ranges::stable_partition(last, [&](Unit* unit) { return is_update(*unit); });
    for (Unit* unit : last) unit->order = roles_.nodes().size() - 1;
    for (Unit* unit : all) add(*unit);
    std::erase_if(result_, [&](const Batch& batch) {
      return batch.size() == 1 && !is_worth_a_fusion(*batch[0]);
    });
    return std::move(result_);
  }

 private:
  static constexpr size_t kMostParts = 256;
  enum class Work : uint8_t {
    other,
    of_weights,       // It reads nothing else, as a cast does, so it may run first of all.
    ahead,            // The same, where the step before has done it already.
    for_each_weight,  // An update, or a total such as a gradient's norm.
  };

  void add(Unit& unit) {
    const Work work = unit.is_region && batches_ ? work_of(unit) : Work::other;
    const bool runs_first = work == Work::of_weights || work == Work::ahead;
    if (work == Work::other) run_.reset();
    if (!unit.is_region) return;
    std::optional<size_t>& open = work == Work::ahead ? ahead_ : (runs_first ? weights_ : run_);
    const auto is_in_batch = [&](const Need& need) {
      return std::ranges::count(result_[*open], units_.owner_of(*need.value)) > 0;
    };
    if (open && result_[*open].size() < kMostParts &&
        std::ranges::none_of(unit.needs, is_in_batch)) {
      if (runs_first) unit.order = result_[*open][0]->order;
      result_[*open].push_back(&unit);
      return;
    }
    if (runs_first) run_.reset();
    if (work != Work::other) open = result_.size();
    result_.push_back({&unit});
  }

  /// Nothing in the step waits for an update or for what is made of its results, so all of those
  /// can go together at the end.
  bool goes_last(const Unit& unit) {
    if (!is_update(unit)) {
      return gives_only_results(unit) && std::ranges::any_of(unit.needs, [&](const Need& need) {
               const Unit* source = units_.owner_of(*need.value);
               return source && is_update(*source);
             });
    }
    return std::ranges::all_of(units_.readers_of(unit), [&](const Unit* reader) {
      return !is_update(*reader) && gives_only_results(*reader);
    });
  }
  bool is_update(const Unit& unit) const {
    return batches_ &&
           std::ranges::any_of(unit.members, [](const Node* x) { return x->is("Faultless"); });
  }
  bool gives_only_results(const Unit& unit) const {
    return units_.exports(unit, &units_.results()).empty();
  }

  Work work_of(const Unit& unit) const {
    const auto is_weight = [](const Need& need) {
      return need.value->origin() == Origin::input && !need.value->type().dims().empty() &&
             need.value->type().is_static();
    };
    const auto is_known = [&](const Need& need) {
      return need.value->constant() || is_weight(need);
    };
    const std::optional<std::vector<Tape>> tapes =
        tapes_of(roles_, unit.members, units_.exports(unit));
    const auto is_flat = [](const Tape& tape) { return tape.rows == 1 && !tape.reduces_rows(); };
    if (!tapes || !std::ranges::all_of(*tapes, is_flat)) return Work::other;
    const bool reads_weight = std::ranges::any_of(unit.needs, is_weight);
    if (reads_weight && std::ranges::all_of(unit.needs, is_known) && is_conversion(unit)) {
      if (saves_memory_) return Work::other;
      return std::ranges::any_of(unit.members, is_formed_ahead) ? Work::ahead : Work::of_weights;
    }
    const auto has_total = [](const Tape& tape) { return !tape.sums.empty(); };
    return reads_weight || std::ranges::any_of(*tapes, has_total) ? Work::for_each_weight
                                                                  : Work::other;
  }

  static bool is_formed_ahead(const Node* node) {
    return std::ranges::any_of(node->output()->uses(),
                               [](const Use& use) { return use.node && use.node->is("Ahead"); });
  }

  static bool is_conversion(const Unit& unit) {
    return std::ranges::all_of(unit.members, [](const Node* node) {
      return node->is("Cast") || node->is("Concat") || node->is("Reorder");
    });
  }

  bool is_worth_a_fusion(const Unit& unit) const {
    constexpr size_t kMostOperandsOfAKernel = 3;
    const Node& node = **unit.members.begin();
    const bool takes_launches = node.inputs().size() > kMostOperandsOfAKernel && node.def()->scalar;
    if (unit.members.size() > 1) return true;
    return is_generated_ && (is_only_generated(node) || takes_launches) &&
           tapes_of(roles_, unit.members, units_.exports(unit));
  }

  const Roles& roles_;
  Units& units_;
  bool is_generated_, batches_, saves_memory_;
  std::vector<Batch> result_;
  std::optional<size_t> weights_, ahead_, run_;  // The batches that are open.
};

class Replacer {
 public:
  Replacer(Graph& graph, std::string pass) : graph_(graph), pass_(std::move(pass)) {}

  void add(const PendingFusion& pending, const Node& anchor) {
    Values inputs = pending.inputs;
    for (Value*& x : inputs) x = heirs_.contains(x) ? heirs_.at(x) : x;
    Node* fusion = graph_.add_node(
        {.op = "Fusion",
         .inputs = std::move(inputs),
         .attributes = {{"body", pending.fusion.body}, {"parts", pending.fusion.parts}},
         .outputs = Slots(pending.outputs.size(), true),
         .name = pending.members.back()->name()});
    graph_.place_at(fusion, anchor);
    const Members members(pending.members.begin(), pending.members.end());
    std::vector<std::pair<Value*, Value*>> replaced;
    for (Value* old : pending.outputs) {
      Value* heir = heirs_[old] = fusion->output(replaced.size());
      graph_.set_type(heir, old->type());
      graph_.rename(heir, old->name());
      for (const Use& use : std::vector(old->uses().begin(), old->uses().end())) {
        if (!members.contains(use.node) && !graph_.redirect(use, heir))
          fail("the region of {} reads its own result", *old);
      }
      replaced.emplace_back(old, heir);
    }
    std::vector<Node*> removed = pending.members;
    removed.insert(removed.end(), pending.helpers.begin(), pending.helpers.end());
    graph_.announce({pass_, removed, std::array{fusion}, replaced});
  }

 private:
  Graph& graph_;
  std::string pass_;
  std::unordered_map<const Value*, Value*> heirs_;
};

size_t fuse(Graph& graph, const LoweringTarget& target, const std::string& pass) {
  if (std::ranges::none_of(graph.nodes(), [](const Node* node) { return fits_a_tape(*node); }))
    return 0;
  const Roles roles(graph, target);
  Units units(roles);
  grow_regions(roles, units, target.regions, [&](const Node& a, const Node& b) {
    return target.crosses_nodes || target.have_one_source(a, b);
  });
  std::vector<std::pair<PendingFusion, const Node*>> fusions;
  for (const Batch& batch : Batcher(roles, units, target).run()) {
    if (std::optional<PendingFusion> pending = PendingFusion::of(graph, roles, units, batch))
      fusions.emplace_back(*std::move(pending), roles.nodes()[batch.back()->order]);
  }
  Replacer replacer(graph, pass);
  for (const auto& [pending, anchor] : fusions) replacer.add(pending, *anchor);
  remove_dead_code(graph);
  return fusions.size();
}

}  // namespace

Pass fuse_regions(const LoweringTarget& target) {
  Pass pass{
      .name = kFuseRegions,
      .summary = "Compute maps, index arithmetic and reductions together, where that saves bytes",
      .waits = true};
  if (!target.crosses_nodes) {
    pass.name = "fuse_parts";
    pass.summary =
        "Where fuse_regions is skipped, do the same within each node that was decomposed";
  }
  pass.run = [target, name = pass.name](Graph& graph, PassReport& report) {
    report.rewrites += fuse(graph, target, name);
  };
  return pass;
}

}  // namespace solder::passes
