// The table of state, and the names that stand for it in a file.
#include "solder/ir/state.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <sstream>
#include <unordered_set>

#include "solder/ir/gradient.h"
#include "state_file.h"

namespace solder {
namespace {

constexpr const char* kGradientSuffix = ".grad";
constexpr const char* kNextSuffix = ".next";

struct RoleNames {
  StateRole role;
  std::string_view word;  // In the table's text.
  std::string_view name;  // Of an input. One that starts with a dot follows its owner's.
};
constexpr auto kRoleNames = std::to_array<RoleNames>({
    {StateRole::parameter, "parameter"},
    {StateRole::statistic, "statistic"},
    {StateRole::momentum, "momentum", ".momentum"},
    {StateRole::first_moment, "first_moment", ".adamw.m"},
    {StateRole::second_moment, "second_moment", ".adamw.v"},
    {StateRole::step_count, "step_count", "adamw.step"},
    {StateRole::accumulator, "accumulator", ".accumulation"},
    {StateRole::accumulated_weight, "accumulated_weight", "accumulation.weight"},
    {StateRole::loss_scale, "loss_scale", "loss_scale.value"},
    {StateRole::good_steps, "good_steps", "loss_scale.good_steps"},
    {StateRole::skipped_steps, "skipped_steps", "loss_scale.skipped_steps"},
    {StateRole::fp8_input, "fp8_input", ".fp8.input"},
    {StateRole::fp8_weight, "fp8_weight", ".fp8.weight"},
    {StateRole::fp8_gradient, "fp8_gradient", ".fp8.gradient"},
    {StateRole::weight_scaling, "weight_scaling", ".scaling"},
    {StateRole::other, "other"},
    {StateRole::learning_rate, "learning_rate", "learning_rate"},
    {StateRole::ends_step, "ends_step", "accumulation.ends"},
    {StateRole::share, "share", "data_parallel.share"},
    {StateRole::total, "total"},
});

const RoleNames& names_of_role(StateRole role) {
  return *std::ranges::find(kRoleNames, role, &RoleNames::role);
}

std::string free_state_name(const Graph& graph, const std::string& usual) {
  std::string name = usual;
  for (int count = 2; graph.has_output(name) || graph.find_source(name); ++count)
    name = str("{}_{}", usual, count);
  return name;
}

bool is_set_by_trainer(StateRole role) {
  return role == StateRole::learning_rate || role == StateRole::ends_step ||
         role == StateRole::share;
}

/// Gives the entry the role that its name has, where its owner is in the table too.
void name_role(const std::string& name, StateEntry& entry, const StateTable& table,
               const Value& input) {
  for (const auto& [role, word, usual] : kRoleNames) {
    if (usual.empty() || !name.ends_with(usual)) continue;
    const std::string owner = name.substr(0, name.size() - usual.size());
    const bool fits = usual.starts_with('.') ? is_fp8(role) || table.contains(owner)
                                             : owner.empty() && input.type().dims().size() < 2;
    if (!fits) continue;
    entry.role = role;
    entry.owner = owner;
  }
}

bool is_training_op(const Node* node) {
  const auto is_given = [&](size_t slot) { return node->input(slot) != nullptr; };
  return is_grad(*node) || node->is("SGD") || node->is("AdamW") ||
         (node->def() && std::ranges::any_of(node->def()->state_inputs, is_given));
}

/// As `Mul_3` or `TanhGrad_0`: the writer's name for a value that Solder added.
bool is_named_by_solder(const Value* value) {
  if (!value || !value->producer()) return false;
  const std::string& name = value->name();
  const std::string_view stem(name.data(), name.find_last_not_of("0123456789") + 1);
  return stem.size() < name.size() &&
         (stem.ends_with("Grad_") || stem == value->producer()->op() + "_");
}

}  // namespace

std::vector<StateRow> state_rows(const Graph& graph) {
  const StateTable& table = graph.header().state;
  if (table.empty()) return {};
  std::vector<StateRow> rows;
  for (Value* input : graph.inputs()) {
    const auto found = table.find(input->name());
    if (found == table.end()) continue;
    const auto& [role, owner, gradient, next] = found->second;
    rows.push_back({.input = input,
                    .role = role,
                    .owner = owner,
                    .gradient = graph.output_index(gradient),
                    .next = input->stored() ? graph.output_index(next) : std::nullopt});
  }
  return rows;
}

Value* find_state(const Graph& graph, StateRole role, std::string_view owner) {
  for (const auto& [name, entry] : graph.header().state) {
    if (entry.role != role || entry.owner != owner) continue;
    Value* input = graph.find_source(name);
    if (input && input->origin() == Origin::input) return input;
  }
  return nullptr;
}

Value* next_of(const Graph& graph, const Value& state) {
  const auto entry = graph.header().state.find(state.name());
  if (entry == graph.header().state.end()) return nullptr;
  const std::optional<size_t> index = graph.output_index(entry->second.next);
  return index ? graph.outputs()[*index].value : nullptr;
}

void declare_state(Graph& graph, Value* value, StateRole role, std::string owner) {
  graph.make_input(value);
  StateEntry& entry = graph.header().state[value->name()];
  entry.role = role;
  entry.owner = std::move(owner);
}

Value* add_state(Graph& graph, StateRole role, Tensor first, std::string owner) {
  const std::string name = free_state_name(graph, str("{}{}", owner, names_of_role(role).name));
  Value* state = graph.add_initializer(name, std::move(first));
  declare_state(graph, state, role, std::move(owner));
  return state;
}

void set_next(Graph& graph, const Value& state, Value* next) {
  std::string& name = graph.header().state[state.name()].next;
  if (const auto index = graph.output_index(name)) return graph.replace_output(*index, next);
  name = free_state_name(graph, state.name() + kNextSuffix);
  graph.add_output(name, next);
}

void add_gradient(Graph& graph, const Value& parameter, Value* gradient) {
  const std::string usual = parameter.name() + kGradientSuffix;
  if (graph.has_output(usual)) fail("the model has an output '{}' already", usual);
  const std::string name = free_state_name(graph, usual);
  graph.header().state[parameter.name()].gradient = name;
  graph.add_output(name, gradient);
}

void remove_gradients(Graph& graph) {
  std::unordered_set<std::string> names;
  for (auto& [name, entry] : graph.header().state) names.insert(std::exchange(entry.gradient, ""));
  graph.remove_outputs([&](const Graph::Output& output) { return names.contains(output.name); });
}

StateTable state_by_names(const Graph& graph) {
  const auto output_of = [&](const Value& input, const char* suffix) {
    const std::string name = input.name() + suffix;
    return graph.has_output(name) ? name : "";
  };
  StateTable table;
  for (const Value* input : graph.inputs()) {
    const StateEntry entry{.role = StateRole::parameter,
                           .gradient = output_of(*input, kGradientSuffix),
                           .next = input->stored() ? output_of(*input, kNextSuffix) : ""};
    if (!entry.gradient.empty() || !entry.next.empty()) table[input->name()] = entry;
  }
  if (table.empty()) return table;
  for (const Value* input : graph.inputs()) {
    if (!input->stored() || !input->type().shape) continue;
    const auto known = table.find(input->name());
    StateEntry entry = known == table.end() ? StateEntry() : known->second;
    if (entry.gradient.empty()) name_role(input->name(), entry, table, *input);
    if ((known != table.end()) != is_set_by_trainer(entry.role)) table[input->name()] = entry;
  }
  return table;
}

std::optional<std::string> print_state(const Graph& graph) {
  const std::vector<StateRow> rows = state_rows(graph);
  // An empty table says that the names mean nothing.
  if (rows.empty() && state_by_names(graph).empty()) return std::nullopt;
  const auto output = [&](std::optional<size_t> index) {
    return index ? graph.outputs()[*index].name : "";
  };
  std::ostringstream text;
  for (const StateRow& row : rows) {
    text << (&row == rows.data() ? "" : " ") << names_of_role(row.role).word;
    for (const std::string& name :
         {row.input->name(), row.owner, output(row.gradient), output(row.next)})
      text << ' ' << std::quoted(name, '\'');
  }
  return text.str();
}

StateTable parse_state(const std::string& text) {
  StateTable table;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    const auto* known = std::ranges::find(kRoleNames, word, &RoleNames::word);
    if (known == kRoleNames.end())
      fail("its metadata '{}' has the role '{}'; was it written by a newer Solder?", kStateKey,
           word);
    std::string name;
    StateEntry entry{known->role};
    for (std::string* field : {&name, &entry.owner, &entry.gradient, &entry.next}) {
      if (!(words >> std::quoted(*field, '\''))) fail("its metadata '{}' is cut short", kStateKey);
    }
    table[name] = entry;
  }
  return table;
}

// Only a file that Solder wrote meant those names. One for another runtime has none of its ops.
StateTable migrated_state(const Graph& graph) {
  StateTable table = state_by_names(graph);
  if (table.empty() || std::ranges::any_of(graph.nodes(), is_training_op)) return table;
  for (const auto& [name, entry] : table) {
    const auto index = graph.output_index(entry.next.empty() ? entry.gradient : entry.next);
    const Node* last = index ? graph.outputs()[*index].value->producer() : nullptr;
    if (last && std::ranges::any_of(last->inputs(), is_named_by_solder)) return table;
  }
  return {};
}

}  // namespace solder
