// A graph as units of work, each a region or an outsider, in an order in which they can run.
#pragma once

#include <deque>
#include <set>

#include "lowering/regions/roles.h"

namespace solder::passes {

using Members = std::unordered_set<Node*>;

struct Unit {
  size_t id = 0;
  size_t order = 0;  ///< A position among the graph's nodes. It is after all that it reads.
  bool is_region = false;
  /// A region may hold copies of nodes that another owns. Empty once it has joined another.
  Members members;
  std::vector<Need> needs;  ///< From outside, each value once.
};

class Units {
 public:
  explicit Units(const Roles& roles);

  /// Some may have no members left.
  std::deque<Unit>& all() { return units_; }
  /// It stands for the graph's outputs.
  const Unit& results() const { return units_.back(); }
  /// Null for an input or a constant.
  Unit* owner_of(const Value& value) const;
  /// In the order of the graph.
  std::vector<Node*> sorted(const Members& members) const;

  /// The first few regions that read a value's elements.
  std::vector<Unit*> regions_reading(const Value& value);
  /// Those that read any of its results. One may be listed twice.
  std::vector<const Unit*> readers_of(const Unit& owner) const;
  /// The results that `owner` must give to units other than those two, which may be null.
  std::vector<Need> exports(const Unit& owner, const Unit* a = nullptr,
                            const Unit* b = nullptr) const;
  /// Those of `members` that `results` depend on.
  Members behind(const std::vector<Need>& results, const Members& members) const;

  /// The units that must come after `late` if it is joined by `early`. Empty if `late` depends on
  /// one of them, if that would take long to find out, or if one is an exchange, which must not
  /// wait.
  std::optional<std::vector<Unit*>> between(const Unit& early, const Unit& late);
  /// Returns false, changing nothing, if that would close a cycle.
  bool join(Unit& early, Unit& late);
  void set_members(Unit& unit, Members members);

 private:
  void find_needs(Unit& unit, const std::vector<Need>& all);

  const Roles& roles_;
  std::deque<Unit> units_;
  std::unordered_map<const Node*, Unit*> owners_;
  struct Readers {
    std::set<size_t> all, of_elements;  // Ids.
  };
  std::unordered_map<const Value*, Readers> readers_;
};

}  // namespace solder::passes
