// A view becomes no task. A kernel reads it where it lies, or else asks for it dense, and then a
// copy comes before that kernel. A part of a Concat is written in place where it is a stretch of
// the whole.
#include "schedule.h"

#include <algorithm>
#include <unordered_set>

#include "solder/ir/fusion.h"
#include "solder/ir/op_attributes.h"
#include "solder/kernels/link.h"
#include "solder/kernels/views.h"
#include "solder/kernels/widening.h"

namespace solder {
namespace {

using Storages = std::unordered_set<const Value*>;

/// For each task, whether the outputs or `needed` depend on it, other than by way of `given`.
Slots needed_tasks(const TaskSchedule& schedule, Storages needed, const Storages& given) {
  for (const auto& [value, location] : schedule.outputs) needed.insert(location.storage);
  const auto is_needed = [&](const Task::Access& x) { return needed.contains(x.location.storage); };
  Slots result(schedule.tasks.size());
  for (size_t i = result.size(); i-- > 0;) {
    if (std::ranges::none_of(schedule.tasks[i].writes, is_needed)) continue;
    result[i] = true;
    for (const Task::Access& read : schedule.tasks[i].reads) {
      if (!given.contains(read.location.storage)) needed.insert(read.location.storage);
    }
  }
  return result;
}

}  // namespace

class TaskSchedule::Scheduler {
 public:
  Scheduler(TaskSchedule& schedule, const Lowering& lowering, const PlanTarget& target, Shard shard)
      : schedule_(schedule),
        lowering_(lowering),
        target_(target),
        traits_(target.device.traits()),
        shard_(shard),
        graph_(schedule.sized_.graph()) {}

  void run() {
    Origins origins(lowering_.graph.node_count());
    for (const Node* node : lowering_.graph.nodes()) {
      for (const Node* copy : schedule_.sized_.copy(*node))
        origins[copy] = lowering_.origins.at(node);
    }
    Values results;
    for (const Graph::Output& output : lowering_.graph.outputs())
      graph_.add_output(output.name, results.emplace_back(schedule_.sized_.copy_of(output.value)));
    // Much was there only for its sizes. With that gone, a kernel can tell which results are read.
    remove_dead_code(graph_);
    const std::vector<Node*> nodes = graph_.nodes();
    for (const Value* result : results) results_.insert(behind_reshapes(result));
    schedule_.inputs = graph_.inputs();
    Builder builder(graph_);
    const Expr random = builder(graph_.add_input("", {DType::int64, Shape{2}}));
    schedule_.random = random.value();
    schedule_.next_random = (random + random.ints({0, 1})).value();

    for (const Node* node : nodes) add(*node, origins[node]);
    if (!lacks_.empty()) refuse();
    add(*schedule_.next_random->producer(), {});
    add_outputs(results);
    move_parts_into_wholes();
    add_carries();
    for (const auto& [now, output] : ahead_)
      schedule_.ahead.push_back({now, schedule_.outputs[output].second});
  }

 private:
  using Role = KernelContext::Role;

  /// The node that a view came from, and that a copy of it is named after.
  struct Viewed {
    const Value* storage;
    std::string op;
    NodeOrigin origin;
  };

  /// Profiles and plans go by the op that users know.
  static std::string task_name(const OpDef& def) {
    if (def.forward) return task_name(*def.forward) + "Grad";
    return def.name == "TiledAttention" ? "FusedAttention" : def.name;
  }

  static const Value* behind_reshapes(const Value* value) {
    while (value->producer() && value->producer()->def()->is_view)
      value = value->producer()->input(0);
    return value;
  }

  View view_of(const Value* value) const { return view_in(&schedule_.views_, *value); }
  Location location_of(const Value* value) const {
    const auto found = viewed_.find(value);
    if (found == viewed_.end()) return {value};
    return {found->second.storage, view_of(value).offset * bits(value->dtype()) / 8};
  }
  bool is_plain(const Value* value) const {
    return is_dense(view_of(value), value->type().sizes()) &&
           location_of(value).offset % traits_.alignment == 0;
  }

  void add(const Node& node, const NodeOrigin& origin) {
    try {
      const bool has_views =
          traits_.takes_views && node.input(0) && bits(node.input(0)->dtype()) >= 8;
      if (node.def()->is_view) return add_reshape(node, origin);
      if (node.is("Ahead")) return add_ahead(node, origin);
      if (node.is("Exchange")) return add_exchange(node, origin);
      if (has_views && is_strided_view(node)) return add_views(node, origin);
      if (has_views && node.is("Concat")) return add_concat(node, origin);
      add_kernel(node, origin);
    } catch (const DeviceFailure&) {
      throw;
    } catch (const Error& error) {
      fail("{}: {}", origin, error.what());
    }
  }

  void note_view(const Value* value, const Value* of, View view, Viewed name) {
    if (bytes_of(value) == 0) view = {dense_strides(value->type().sizes())};
    name.storage = location_of(of).storage;
    viewed_[value] = std::move(name);
    schedule_.views_[value] = std::move(view);
  }

  void add_reshape(const Node& node, const NodeOrigin& origin) {
    if (!node.output()) return;
    const Ints sizes = node.output()->type().sizes();
    const Value* x = node.input(0);
    std::optional<View> view = reshaped_view(view_of(x), x->type().sizes(), sizes);
    if (!view) {
      x = plain(x);
      view = {dense_strides(sizes)};
    }
    note_view(node.output(), x, *view,
              viewed_.contains(x) ? viewed_.at(x) : Viewed{.op = node.op(), .origin = origin});
  }

  /// Its input gets memory of its own, which it is all of.
  void add_ahead(const Node& node, const NodeOrigin& origin) {
    const Value* x = node.input(0);
    if (viewed_.contains(x) || wholes_.contains(x) || !x->producer() || results_.contains(x))
      x = copied(x, node.op(), origin);
    results_.insert(x);
    ahead_.emplace_back(x, node.attributes().as<Ahead>().output);
    note_view(node.output(), x, view_of(x), {.op = node.op(), .origin = origin});
  }

  void add_views(const Node& node, const NodeOrigin& origin) {
    const std::vector<View> views =
        views_after(*node.def(), signature_of(node), view_of(node.input(0)));
    for (const Value* y : node.outputs()) {
      if (y) note_view(y, node.input(0), views[y->slot()], {.op = node.op(), .origin = origin});
    }
  }

  void add_concat(const Node& node, const NodeOrigin& origin) {
    const Value* whole = node.output();
    const Ints sizes = whole->type().sizes();
    const int64_t axis = wrap_axis(node.attributes().as<attr::Axis>().axis, std::ssize(sizes));
    View place{dense_strides(sizes)};
    const bool is_in_stretches = AxisSplit::of(sizes, axis).outer == 1;
    for (size_t slot = 0; slot < node.inputs().size(); ++slot) {
      const Value* part = node.input(slot);
      const int64_t offset = place.offset * bits(whole->dtype()) / 8;
      if (is_in_stretches && offset % traits_.alignment == 0 && can_move(part)) {
        wholes_[location_of(part).storage] = {whole, offset};
      } else if (bytes_of(part) > 0 || slot == 0) {
        add_copy(node, slot, place, node.op(), origin);
      }
      place.offset += part->type().dim(axis).value() * place.strides[axis];
    }
  }

  /// Whether it is all of a result that nothing else gives a place.
  bool can_move(const Value* part) const {
    const Value* storage = location_of(part).storage;
    return storage->producer() && is_plain(part) && bytes_of(part) > 0 &&
           bytes_of(storage) == bytes_of(part) && !wholes_.contains(storage) &&
           !results_.contains(storage);
  }

  /// Copies input `slot` of `node` to that view of its result.
  void add_copy(const Node& node, size_t slot, const View& to, std::string op, NodeOrigin origin) {
    Task task{std::move(op), std::move(origin), context_for(node)};
    const Value& x = *node.input(slot);
    const Move move{.to = to.offset,
                    .loops = {x.type().sizes(), {view_of(&x).strides, to.strides}},
                    .skew = view_of(&x).offset};
    task.kernel = target_.device.move(move, bits(x.dtype()) / 8, task.context->view_input<char>(x),
                                      task.context->output<char>());
    finish(std::move(task));
  }

  /// `value` in memory of its own.
  const Value* copied(const Value* value, const std::string& op, const NodeOrigin& origin) {
    const Node& copy = *graph_.add_node({"Identity", {const_cast<Value*>(value)}});
    add_copy(copy, 0, {dense_strides(value->type().sizes())}, op, origin);
    return copy.output();
  }

  /// `value`, dense and aligned.
  const Value* plain(const Value* value) {
    if (is_plain(value)) return value;
    if (!copies_.contains(value))
      copies_[value] = copied(value, viewed_.at(value).op, viewed_.at(value).origin);
    return copies_.at(value);
  }

  void add_outputs(const Values& results) {
    Slots stays(results.size());
    for (size_t i = 0; i < target_.next_outputs.size(); ++i) {
      if (const std::optional<size_t> output = target_.next_outputs[i])
        stays[*output] = results[*output] == schedule_.inputs[i];
    }
    for (size_t i = 0; i < results.size(); ++i)
      schedule_.outputs.emplace_back(results[i],
                                     stays[i] ? Location{results[i]} : as_output(results[i]));
  }

  void add_carries() {
    for (size_t i = 0; i < target_.next_outputs.size(); ++i) {
      const std::optional<size_t> output = target_.next_outputs[i];
      if (!output) continue;
      const Value* state = schedule_.inputs[i];
      const auto& [value, location] = schedule_.outputs[*output];
      if (!provably_same(state->type(), value->type()))
        fail("the next value of {} is {}, so it cannot be carried over", *state, value->type());
      if (value != state) schedule_.carries.push_back({state, location});
    }
  }

  // Carried state may be overwritten before the caller reads the outputs.
  Location as_output(const Value* result) {
    const Value* dense = plain(result);
    if (location_of(dense).storage->origin() != Origin::input) return location_of(dense);
    return {copied(dense, "Identity",
                   viewed_.contains(dense) ? viewed_.at(dense).origin : NodeOrigin())};
  }

  void add_kernel(const Node& node, const NodeOrigin& origin) {
    Task task{task_name(*node.def()), origin, context_for(node)};
    task.kernel = target_.kernel_for(*task.context);
    if (!task.kernel && lowering_.has_symbols() && (node.def()->decompose || should_widen(node)))
      throw AssumptionBroken();
    task.is_fallback = !task.kernel;
    if (!task.kernel) task.kernel = target_.device.fall_back(*task.context);
    if (!task.kernel) {
      const std::string what = str("{} on {}", node.op(), node.input(0)->dtype());
      lacks_.try_emplace(what, str("{}: {} on {} is not supported on device '{}'", origin,
                                   node.op(), node.input(0)->type(), target_.device.name()));
      return;
    }
    finish(std::move(task));
  }

  void add_exchange(const Node& node, const NodeOrigin& origin) {
    const Exchange exchange = Exchange::of(node);
    if (exchange.processes != target_.processes)
      fail("it is for {} processes, and there are {}", exchange.processes,
           std::max(target_.processes, 1));
    Task task{exchange.name(), origin, context_for(node), [] {}, traits_.computes_on_host ? 0 : 1};
    const ExchangeBuffers buffers = ExchangeBuffers::of(*task.context);
    if (target_.link) {
      const Link::Transfer transfer = target_.link->transfer(buffers);
      std::tie(task.kernel, task.finish) = std::pair(transfer.start, transfer.finish);
    }
    finish(std::move(task));
  }

  [[noreturn]] void refuse() const {
    std::vector<std::string> all;
    for (const auto& [kind, first] : lacks_) all.push_back(first);
    throw Error(join(all, "; "));
  }

  std::shared_ptr<KernelContext> context_for(const Node& node) const {
    return std::make_shared<KernelContext>(node, shard_, &schedule_.views_);
  }

  // What a task reads is what its kernel asked for, which may be less than its node's inputs.
  void finish(Task task) {
    for (KernelContext::Binding& binding : task.context->bindings()) {
      if (binding.role == Role::input)
        task.reads.push_back({location_of(plain(binding.value)), &binding});
      if (binding.role == Role::view) task.reads.push_back({location_of(binding.value), &binding});
      if (binding.role == Role::random) task.reads.push_back({{schedule_.random}, &binding});
      if (binding.role == Role::output) task.writes.push_back({{binding.value}, &binding});
    }
    schedule_.tasks.push_back(std::move(task));
  }

  void move_parts_into_wholes() {
    const auto move = [&](Location& location) {
      for (auto whole = wholes_.find(location.storage); whole != wholes_.end();
           whole = wholes_.find(location.storage))
        location = {whole->second.storage, whole->second.offset + location.offset};
    };
    for (Task& task : schedule_.tasks) {
      for (Task::Access& read : task.reads) move(read.location);
      for (Task::Access& write : task.writes) move(write.location);
    }
    for (auto& [value, location] : schedule_.outputs) move(location);
  }

  TaskSchedule& schedule_;
  const Lowering& lowering_;
  const PlanTarget& target_;
  DeviceTraits traits_;
  Shard shard_;
  Graph& graph_;
  std::map<std::string, std::string> lacks_;  // What is said of the first node, by op and type.
  std::unordered_set<const Value*> results_;
  std::unordered_map<const Value*, Viewed> viewed_;
  std::unordered_map<const Value*, const Value*> copies_;
  std::unordered_map<const Value*, Location> wholes_;   // Where each part of a Concat is written.
  std::vector<std::pair<const Value*, size_t>> ahead_;  // Each with the output that is its next.
};

TaskSchedule::TaskSchedule(const Lowering& lowering, const Arguments& arguments,
                           const PlanTarget& target, Shard shard)
    : sized_(lowering.graph, types_of(arguments)) {
  Scheduler(*this, lowering, target, shard).run();
  drop_unneeded_tasks();
}

void TaskSchedule::drop_unneeded_tasks() {
  const auto draws = [](const Task::Access& x) {
    return x.binding->role == KernelContext::Role::random;
  };
  const auto has_draws = [&](const Task& task) { return std::ranges::any_of(task.reads, draws); };
  Storages needed;
  if (std::ranges::any_of(tasks, has_draws)) {
    carries.push_back({random, {next_random}});
    needed.insert(next_random);
  }
  Storages given;
  for (const Carry& carry : ahead) given.insert(carry.state);
  const Slots when_cold = needed_tasks(*this, needed, {});
  const Slots when_warm = given.empty() ? when_cold : needed_tasks(*this, needed, given);
  for (size_t i = 0; i < tasks.size(); ++i) {
    if (!when_cold[i]) tasks[i].kernel = nullptr;
    tasks[i].is_only_for_cold_starts = !when_warm[i];
  }
  std::erase_if(tasks, [](const Task& task) { return !task.kernel; });
}

std::vector<const Value*> TaskSchedule::constants() const {
  std::vector<const Value*> found;
  Storages seen;
  const auto note = [&](const Value* storage) {
    if (storage->constant() && bytes_of(storage) > 0 && seen.insert(storage).second)
      found.push_back(storage);
  };
  for (const auto& [value, location] : outputs) note(location.storage);
  for (const Task& task : tasks) {
    for (const Task::Access& read : task.reads) note(read.location.storage);
  }
  return found;
}

size_t TaskSchedule::constant_bytes() const {
  size_t bytes = 0;
  std::unordered_set<const void*> counted;
  for (const Value* value : constants())
    bytes += counted.insert(value->constant()->data()).second ? bytes_of(value) : 0;
  return bytes;
}

size_t TaskSchedule::input_bytes() const {
  size_t bytes = 0;
  for (const Value* input : inputs) bytes += bytes_of(input);
  return bytes;
}

const Value* TaskSchedule::twin_of(const Value* storage) {
  return sized_.graph().add_node({"Identity", {const_cast<Value*>(storage)}})->output();
}

}  // namespace solder
