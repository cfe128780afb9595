// The order is kept as Pearce and Kelly keep it: a join looks only at what lies between the two.
#include "lowering/regions/units.h"

#include <algorithm>

namespace solder::passes {
namespace {

constexpr size_t kMostEdgesSearched = 1024;

}  // namespace

Units::Units(const Roles& roles)
    : roles_(roles), owners_(roles.nodes().size()), readers_(roles.nodes().size()) {
  for (Node* node : roles.nodes()) {
    const Role role = roles.of(*node);
    if (role != Role::member && role != Role::outsider) continue;
    Unit& unit = units_.emplace_back(Unit{
        .id = units_.size(), .order = roles.position_of(*node), .is_region = role == Role::member});
    owners_[node] = &unit;
    set_members(unit, {node});
  }
  find_needs(units_.emplace_back(Unit{.id = units_.size(), .order = SIZE_MAX}), roles.results());
}

Unit* Units::owner_of(const Value& value) const {
  return value.producer() ? owners_.at(value.producer()) : nullptr;
}

std::vector<Node*> Units::sorted(const Members& members) const {
  std::vector<std::pair<size_t, Node*>> placed;
  for (Node* node : members) placed.emplace_back(roles_.position_of(*node), node);
  std::ranges::sort(placed);
  std::vector<Node*> nodes;
  for (const auto& [position, node] : placed) nodes.push_back(node);
  return nodes;
}

std::vector<Unit*> Units::regions_reading(const Value& value) {
  constexpr size_t kMostReaders = 16;
  std::vector<Unit*> regions;
  size_t seen = 0;
  for (const size_t id : readers_[&value].of_elements) {
    if (++seen > kMostReaders) break;
    if (units_[id].is_region) regions.push_back(&units_[id]);
  }
  return regions;
}

std::vector<const Unit*> Units::readers_of(const Unit& owner) const {
  std::vector<const Unit*> readers;
  for (const Need& result : exports(owner)) {
    for (const size_t id : readers_.at(result.value).all) readers.push_back(&units_[id]);
  }
  return readers;
}

std::vector<Need> Units::exports(const Unit& owner, const Unit* a, const Unit* b) const {
  const auto has_other = [&](const std::set<size_t>& ids) {
    return std::ranges::any_of(ids,
                               [&](size_t id) { return &units_[id] != a && &units_[id] != b; });
  };
  std::vector<Need> results;
  for (const Node* node : sorted(owner.members)) {
    if (owners_.at(node) != &owner) continue;
    for (Value* y : node->outputs()) {
      const auto found = readers_.find(y);
      if (found != readers_.end() && has_other(found->second.all))
        results.push_back({y, has_other(found->second.of_elements)});
    }
  }
  return results;
}

Members Units::behind(const std::vector<Need>& results, const Members& members) const {
  Members found;
  for (std::vector<Need> pending = results; !pending.empty();) {
    Node* node = pending.back().value->producer();
    pending.pop_back();
    if (members.contains(node) && found.insert(node).second)
      pending.insert(pending.end(), roles_.needs_of(*node).begin(), roles_.needs_of(*node).end());
  }
  return found;
}

std::optional<std::vector<Unit*>> Units::between(const Unit& early, const Unit& late) {
  std::vector<Unit*> found;
  std::unordered_set<const Unit*> seen;
  size_t edges = 0;
  for (size_t next = 0; next <= found.size(); ++next) {
    const Unit& unit = next == 0 ? early : *found[next - 1];
    for (const Need& result : exports(unit)) {
      for (const size_t id : readers_.at(result.value).all) {
        Unit& reader = units_[id];
        if (++edges > kMostEdgesSearched || (&reader == &late && next > 0)) return std::nullopt;
        if (reader.order >= late.order || !seen.insert(&reader).second) continue;
        if (!reader.members.empty() && (*reader.members.begin())->is("Exchange"))
          return std::nullopt;
        found.push_back(&reader);
      }
    }
  }
  return found;
}

bool Units::join(Unit& early, Unit& late) {
  std::optional<std::vector<Unit*>> after = between(early, late);
  if (!after) return false;
  if (!after->empty()) {
    std::vector<Unit*> moved = {&late};
    std::unordered_set<const Unit*> seen;
    for (size_t next = 0; next < moved.size(); ++next) {
      if (moved.size() > kMostEdgesSearched) return false;
      for (const Need& need : moved[next]->needs) {
        Unit* source = owner_of(*need.value);
        if (source && source->order > early.order && seen.insert(source).second)
          moved.push_back(source);
      }
    }
    std::ranges::sort(moved, {}, &Unit::order);
    std::ranges::sort(*after, {}, &Unit::order);
    // What `late` reads takes the first places, and what reads `early` the last.
    std::vector<size_t> places = {early.order};
    const size_t before = moved.size();
    moved.insert(moved.end(), after->begin(), after->end());
    for (const Unit* unit : moved) places.push_back(unit->order);
    std::ranges::sort(places);
    for (size_t i = 0; i < moved.size(); ++i) moved[i]->order = places[i < before ? i : i + 1];
  }
  Members members = late.members;
  for (Node* node : early.members) {
    members.insert(node);
    if (owners_.at(node) == &early) owners_[node] = &late;
  }
  set_members(early, {});
  set_members(late, std::move(members));
  return true;
}

void Units::set_members(Unit& unit, Members members) {
  unit.members = std::move(members);
  std::vector<Need> all;
  for (const Node* node : sorted(unit.members))
    all.insert(all.end(), roles_.needs_of(*node).begin(), roles_.needs_of(*node).end());
  find_needs(unit, all);
}

void Units::find_needs(Unit& unit, const std::vector<Need>& all) {
  for (const Need& need : std::exchange(unit.needs, {})) {
    readers_[need.value].all.erase(unit.id);
    readers_[need.value].of_elements.erase(unit.id);
  }
  for (const Need& need : all) {
    if (unit.members.contains(need.value->producer())) continue;
    Readers& readers = readers_[need.value];
    if (readers.all.insert(unit.id).second) unit.needs.push_back(need);
    if (need.elements) readers.of_elements.insert(unit.id);
  }
  for (Need& need : unit.needs) need.elements = readers_[need.value].of_elements.contains(unit.id);
}

}  // namespace solder::passes
