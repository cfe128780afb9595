// Each member starts as a region of its own. From the last to the first, a region then tries three
// moves, and makes those that save memory traffic:
//
//   copy:     a reader computes a value again, from what it reads anyway or from something narrower
//   join:     it becomes part of a reader
//   pair up:  it becomes one with a region that reads the same tensor
//
// Going backwards gives a value to those that read it, not to whatever else could compute it.
#include "lowering/regions/growth.h"

#include <algorithm>
#include <ranges>

namespace solder::passes {
namespace {

struct Cost {
  int64_t bytes = 0;
  size_t launches = 0;

  Cost operator+(const Cost& other) const {
    return {bytes + other.bytes, launches + other.launches};
  }
};

class Grower {
 public:
  Grower(const Roles& roles, Units& units, Regions kind,
         const std::function<bool(const Node&, const Node&)>& may_join)
      : roles_(roles),
        units_(units),
        is_generated_(kind == Regions::generated),
        may_join_(may_join) {
    size_t outsiders = 0;
    for (const Node* node : roles.nodes())
      outsiders_before_.push_back(outsiders += roles.of(*node) == Role::outsider ? 1 : 0);
  }

  void run() {
    constexpr int kMostRounds = 6;
    for (int round = 0; round < kMostRounds; ++round) {
      bool has_changed = false;
      for (Unit* unit : regions_backwards()) {
        if (!unit->members.empty()) has_changed = improve(*unit, round > 0) || has_changed;
      }
      if (!has_changed && round > 0) break;
    }
    for (Unit* unit : regions_backwards()) prune(*unit);
  }

 private:
  std::vector<Unit*> regions_backwards() {
    std::vector<Unit*> regions;
    for (Unit& unit : units_.all()) {
      if (unit.is_region && !unit.members.empty()) regions.push_back(&unit);
    }
    std::ranges::sort(regions, std::greater(), &Unit::order);
    return regions;
  }

  void prune(Unit& unit) {
    Members needed = units_.behind(units_.exports(unit), unit.members);
    if (needed.size() < unit.members.size()) set_members(unit, std::move(needed));
  }
  void set_members(Unit& unit, Members members) {
    units_.set_members(unit, std::move(members));
    costs_.erase(&unit);
  }

  bool improve(Unit& unit, bool pairs_up) {
    prune(unit);
    bool has_changed = false;
    for (const Need& result : units_.exports(unit)) {
      const std::vector<Unit*> readers = units_.regions_reading(*result.value);
      for (Unit* reader : readers) {
        // Where a lone node has one reader, joining that comes to the same.
        if (unit.members.size() > 1 || readers.size() > 1 || !units_.exports(unit, reader).empty())
          has_changed = try_copy(unit, *result.value, *reader) || has_changed;
      }
    }
    std::vector<Unit*> readers;
    for (const Need& result : units_.exports(unit))
      std::ranges::copy(units_.regions_reading(*result.value), std::back_inserter(readers));
    if (join_best(unit, readers)) return true;
    return (pairs_up && join_best(unit, fellow_readers(unit))) || has_changed;
  }

  /// Those that are near. Bringing distant work together would keep its results alive for long.
  std::vector<Unit*> fellow_readers(const Unit& unit) {
    constexpr size_t kMostOutsidersBetween = 8;
    const auto size_of = [&](const Need& need) {
      return need.elements ? element_count(roles_.sized(need.value)->type().sizes()) : 0;
    };
    int64_t largest = 2;
    for (const Need& need : unit.needs) largest = std::max(largest, size_of(need));
    std::vector<Unit*> fellows;
    for (const Need& need : unit.needs) {
      if (size_of(need) < largest) continue;
      for (Unit* other : units_.regions_reading(*need.value)) {
        if (other->order > unit.order &&
            outsiders_before_[other->order] - outsiders_before_[unit.order] <=
                kMostOutsidersBetween)
          fellows.push_back(other);
      }
    }
    return fellows;
  }

  bool join_best(Unit& early, std::vector<Unit*> candidates) {
    std::ranges::sort(candidates, {}, &Unit::order);
    candidates.erase(std::ranges::unique(candidates).begin(), candidates.end());
    Unit* best = nullptr;
    int64_t most = -1;
    for (Unit* late : candidates) {
      if (const int64_t saved = saving_of_join(early, *late); saved > most)
        std::tie(best, most) = std::pair(late, saved);
    }
    if (!best || !units_.join(early, *best)) return false;
    costs_.erase(best);
    return true;
  }

  /// In bytes. Negative if they cannot or should not be joined.
  int64_t saving_of_join(Unit& early, Unit& late) {
    if (!may_mix(early, late) || !units_.between(early, late)) return -1;
    Members members = late.members;
    members.insert(early.members.begin(), early.members.end());
    std::vector<Need> results = units_.exports(early, &late);
    const bool hides_all = std::ranges::none_of(results, &Need::elements);
    std::ranges::copy(units_.exports(late), std::back_inserter(results));
    const std::optional<Cost> joined = cost_of(members, results);
    const std::optional<Cost> apart = joined ? cost_of_both(early, late) : std::nullopt;
    if (!joined || !apart) return -1;
    const bool gains =
        joined->launches < apart->launches ||
        (joined->launches == apart->launches && hides_all && joined->bytes < apart->bytes);
    return gains ? apart->bytes - joined->bytes : -1;
  }

  bool try_copy(Unit& owner, Value& value, Unit& reader) {
    if (!may_mix(owner, reader)) return false;
    const Members cone = cone_of(owner, value, reader);
    if (cone.empty()) return false;
    Members members = reader.members;
    members.insert(cone.begin(), cone.end());
    // The owner must give what the copy starts from, and the rest of what the reader takes.
    std::vector<Need> results = units_.exports(owner, &reader);
    for (const Node* node : units_.sorted(members)) {
      for (const Need& need : roles_.needs_of(*node)) {
        if (members.contains(need.value->producer()) || units_.owner_of(*need.value) != &owner)
          continue;
        const auto found = std::ranges::find(results, need.value, &Need::value);
        (found == results.end() ? results.emplace_back(need) : *found).elements |= need.elements;
      }
    }
    const std::optional<Cost> of_reader = cost_of(members, units_.exports(reader));
    const std::optional<Cost> of_owner = of_reader ? cost_of(owner.members, results) : std::nullopt;
    const std::optional<Cost> before = of_owner ? cost_of_both(owner, reader) : std::nullopt;
    if (!of_reader || !of_owner || !before) return false;
    const Cost after = *of_reader + *of_owner;
    if (after.bytes >= before->bytes || after.launches > before->launches) return false;
    set_members(reader, std::move(members));
    prune(owner);
    return true;
  }

  /// The nodes of `owner` that give `value`, back to what is in memory anyway. Empty if there are
  /// none that may be computed twice.
  Members cone_of(const Unit& owner, Value& value, const Unit& reader) const {
    constexpr size_t kLargestCone = 32;
    std::unordered_set<const Value*> stored;
    for (const std::vector<Need>& list : {units_.exports(owner), reader.needs}) {
      for (const Need& need : list) {
        if (need.elements && need.value != &value) stored.insert(need.value);
      }
    }
    Members cone;
    for (Values pending = {&value}; !pending.empty();) {
      const Value* next = pending.back();
      pending.pop_back();
      Node* node = next->producer();
      if (!owner.members.contains(node) || stored.contains(next) || !may_repeat(*node) ||
          !cone.insert(node).second)
        continue;
      for (const Need& need : roles_.needs_of(*node)) {
        if (need.elements) pending.push_back(need.value);
      }
    }
    return cone.size() <= kLargestCone && stays_owned(owner, cone) ? cone : Members();
  }

  /// A copy may not start from what is itself only a copy, since nobody stores that.
  bool stays_owned(const Unit& owner, const Members& cone) const {
    return std::ranges::all_of(cone, [&](const Node* node) {
      return std::ranges::all_of(roles_.needs_of(*node), [&](const Need& need) {
        Node* source = need.value->producer();
        return cone.contains(source) || !owner.members.contains(source) ||
               units_.owner_of(*need.value) == &owner;
      });
    });
  }

  bool may_repeat(const Node& node) const {
    const std::optional<Scalar> scalar = node.def()->scalar;
    return scalar ? is_generated_ || is_cheap(*scalar) : node.is("Concat") || node.is("Positions");
  }

  bool may_mix(const Unit& a, const Unit& b) const {
    constexpr size_t kMostMembers = 128;
    return !a.members.empty() && a.members.size() + b.members.size() <= kMostMembers &&
           may_join_(**a.members.begin(), **b.members.begin());
  }

  std::optional<Cost> cost_of_both(const Unit& a, const Unit& b) {
    const std::optional<Cost> first = present_cost(a);
    const std::optional<Cost> second = present_cost(b);
    return first && second ? std::optional(*first + *second) : std::nullopt;
  }

  std::optional<Cost> present_cost(const Unit& unit) {
    const std::vector<Need> results = units_.exports(unit);
    const auto [found, is_new] = costs_.try_emplace(&unit);
    Known& known = found->second;
    if (is_new || known.results != results) known = {results, cost_of(unit.members, results)};
    return known.cost;
  }

  std::optional<Cost> cost_of(const Members& members, const std::vector<Need>& results) const {
    const std::optional<std::vector<Tape>> tapes = tapes_of(roles_, members, results);
    if (!tapes) return std::nullopt;
    Cost cost;
    for (const Tape& tape : *tapes) {
      if (!runs_well(tape)) return std::nullopt;
      cost = cost + Cost{tape.bytes(), 1};
    }
    return cost;
  }

  bool runs_well(const Tape& tape) const {
    constexpr size_t kMostStreams = 24;
    constexpr size_t kMostSteps = 400;
    // A GPU's team takes a row, and keeps its column sums in registers. A CPU keeps all in cache.
    const int64_t longest_row = is_generated_ ? 1 << 18 : 1 << 14;
    const auto streams = std::ranges::count_if(tape.steps, [](const Tape::Step& step) {
      return step.kind == Tape::Step::Kind::load && step.level == Tape::Level::element;
    });
    if (streams + tape.stores.size() + tape.sums.size() > kMostStreams ||
        tape.steps.size() > kMostSteps)
      return false;
    if (tape.repeats == Tape::Repeats::costly_steps ||
        (tape.repeats == Tape::Repeats::cheap_steps && !is_generated_))
      return false;
    if (tape.reduces_rows() && tape.sums_columns() &&
        (!tape.has_fixed_columns || tape.columns > Tape::kLongestHeldRow))
      return false;
    // An update is better off with the others, and in place.
    if (tape.reduces_rows() && tape.has(Tape::Step::Kind::faultless)) return false;
    const bool holds_rows = tape.reduces_rows() || (tape.sums_columns() && !is_generated_);
    return !holds_rows || tape.columns <= longest_row;
  }

  struct Known {
    std::vector<Need> results;
    std::optional<Cost> cost;
  };

  const Roles& roles_;
  Units& units_;
  bool is_generated_;
  const std::function<bool(const Node&, const Node&)>& may_join_;
  std::vector<size_t> outsiders_before_;  // By position.
  std::unordered_map<const Unit*, Known> costs_;
};

}  // namespace

std::optional<std::vector<Tape>> tapes_of(const Roles& roles, const Members& members,
                                          const std::vector<Need>& results) {
  std::vector<const Value*> outputs;
  for (const Need& result : results) {
    if (result.elements) outputs.push_back(result.value);
  }
  bool reads_own_sizes = false;
  const auto contains = [&](const Node& node) {
    const Role role = roles.of(node);
    // What the sizes of a member decide could be computed only after the region.
    if (role == Role::sizes) {
      reads_own_sizes |= std::ranges::any_of(roles.needs_of(node), [&](const Need& need) {
        return members.contains(need.value->producer());
      });
    }
    return role == Role::view || members.contains(const_cast<Node*>(&node));
  };
  std::optional<std::vector<Tape>> tapes =
      tapes_for({contains, [&](const Value* value) { return roles.sized(value); }}, outputs);
  return reads_own_sizes ? std::nullopt : std::move(tapes);
}

void grow_regions(const Roles& roles, Units& units, Regions kind,
                  const std::function<bool(const Node&, const Node&)>& may_join) {
  Grower(roles, units, kind, may_join).run();
}

}  // namespace solder::passes
