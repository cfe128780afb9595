#include "solder/ir/graph.h"

#include <algorithm>
#include <map>
#include <queue>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "solder/ir/op.h"

namespace solder {
namespace {

/// Between a node's depth and its readers', so that a subgraph can take its place and deepen
/// nothing.
constexpr size_t kDepthRoom = 1 << 20;

}  // namespace

bool Value::is_output() const {
  return std::ranges::any_of(uses_, [](const Use& use) { return use.node == nullptr; });
}

std::optional<double> Value::scalar() const {
  const Tensor* tensor = constant();
  if (!tensor || tensor->size() != 1 || !is_numeric(tensor->dtype())) return std::nullopt;
  return tensor->at(0);
}

bool Body::is_capture(const Value& value) const {
  const auto found = value.producer() ? captures.end() : captures.find(value.name());
  if (found == captures.end()) return false;
  const std::optional<Tensor>& lent = found->second.tensor;
  const Tensor* tensor = value.constant();
  if (!tensor) return value.origin() == Origin::input;
  return lent && lent->data() == tensor->data() && lent->dtype() == tensor->dtype() &&
         lent->sizes() == tensor->sizes();
}

Value* Node::captured(std::string_view name) const {
  const std::vector<std::string>& names = foreign_.captures;
  const auto found = std::ranges::lower_bound(names, name);
  if (found == names.end() || *found != name) fail("{} does not capture '{}'", *this, name);
  return *(inputs().end() - (names.end() - found));
}

struct Graph::Streams {
  std::unordered_set<int64_t> taken;
  uint64_t drawn = 0;
};

struct Graph::Names {
  std::map<std::string, size_t, std::less<>> outputs;
  std::multimap<std::string, Value*, std::less<>> sources;

  void add(Value* source) {
    if (!source->name().empty()) sources.emplace(source->name(), source);
  }
  void remove(const Value* source) {
    const auto [first, last] = sources.equal_range(source->name());
    const auto entry = std::find_if(first, last, [&](const auto& x) { return x.second == source; });
    if (entry != last) sources.erase(entry);
  }
};

Graph::Graph(const Registry& registry)
    : registry_(&registry),
      streams_(std::make_unique<Streams>()),
      names_(std::make_unique<Names>()) {}

Graph::Graph(const Graph& other) : Graph(*other.registry_) {
  header_ = other.header_;
  *streams_ = *other.streams_;
  std::unordered_map<const Value*, Value*> copies{{nullptr, nullptr}};
  copies.reserve(other.sources_.size() + 2 * other.node_count_);
  for (const auto& source : other.sources_) {
    Value* copy = add_source(source->name_, source->type_, source->origin_, source->stored_);
    copy->carried_ = source->carried_;
    copies[source.get()] = copy;
  }
  for (const Value* input : other.inputs_) inputs_.push_back(copies.at(input));
  for (const Node* node : other.nodes()) {
    Values inputs = node->inputs();
    for (Value*& input : inputs) input = copies.at(input);
    const Node* copy = add_copy(*node, std::move(inputs));
    for (const auto& output : node->owned_) copies[output.get()] = copy->outputs_[output->slot_];
  }
  for (Output output : other.outputs_) {
    output.value = copies.at(output.value);
    add_output(std::move(output));
  }
}

Graph::Graph(Graph&& other) noexcept = default;
Graph::~Graph() = default;

Graph& Graph::operator=(Graph other) noexcept {
  other.revision_ += revision_ + 1;
  std::destroy_at(this);
  return *std::construct_at(this, std::move(other));
}

Values Graph::sources() const {
  Values values;
  for (const auto& source : sources_) values.push_back(source.get());
  return values;
}

std::vector<Node*> Graph::nodes() const {
  std::vector<Node*> order;
  order.reserve(node_count_);
  if (is_listed_in_order_) {
    for (const auto& node : nodes_) {
      if (node_count_ == nodes_.size() || !node->erased_) order.push_back(node.get());
    }
    return order;
  }

  // Kahn's algorithm, taking the ready node that was listed first.
  std::vector<size_t> waiting(nodes_.size());
  const auto later = [](const auto& a, const auto& b) { return a.first > b.first; };
  using Ready = std::pair<std::pair<size_t, size_t>, Node*>;
  std::priority_queue<Ready, std::vector<Ready>, decltype(later)> ready;
  size_t arrivals = 0;
  const auto arrive = [&](Node* node) { ready.push({{node->position_, arrivals++}, node}); };

  for (const auto& node : nodes_) {
    if (node->erased_) continue;
    const auto computed = std::ranges::count_if(
        node->inputs(), [](const Value* input) { return input && input->producer_; });
    if (computed == 0) arrive(node.get());
    waiting[node->index_] = computed;
  }
  while (!ready.empty()) {
    order.push_back(ready.top().second);
    ready.pop();
    for (const auto& output : order.back()->owned_) {
      for (const Use& use : output->uses_) {
        if (use.node && use.node->index_ < waiting.size() && --waiting[use.node->index_] == 0)
          arrive(use.node);
      }
    }
  }
  return order;
}

std::optional<size_t> Graph::output_index(std::string_view name) const {
  const auto found = names_->outputs.find(name);
  return found == names_->outputs.end() ? std::nullopt : std::optional(found->second);
}

Value* Graph::find_source(std::string_view name) const {
  const auto found = names_->sources.lower_bound(name);
  return found != names_->sources.end() && found->first == name ? found->second : nullptr;
}

Value* Graph::find(std::string_view name) const {
  if (const auto index = output_index(name)) return outputs_[*index].value;
  if (Value* source = find_source(name)) return source;
  for (const auto& node : nodes_) {
    for (const auto& output : node->owned_) {
      if (!node->erased_ && output->name_ == name) return output.get();
    }
  }
  return nullptr;
}

Value* Graph::add_source(std::string name, Type type, Origin origin, std::optional<Tensor> tensor) {
  ++revision_;
  Value* value = sources_.emplace_back(std::make_unique<Value>()).get();
  value->name_ = std::move(name);
  value->type_ = std::move(type);
  value->origin_ = origin;
  value->stored_ = std::move(tensor);
  names_->add(value);
  return value;
}

Value* Graph::add_input(std::string name, Type type) {
  return inputs_.emplace_back(add_source(std::move(name), std::move(type), Origin::input, {}));
}

Value* Graph::add_initializer(std::string name, Tensor tensor) {
  Type type = Type::of(tensor);
  return add_source(std::move(name), std::move(type), Origin::initializer, std::move(tensor));
}

Value* Graph::add_literal(Tensor tensor) {
  Type type = Type::of(tensor);
  return add_source("", std::move(type), Origin::literal, std::move(tensor));
}

Value* Graph::add_opaque(std::string name, Type type) {
  return add_source(std::move(name), std::move(type), Origin::opaque, {});
}

void Graph::make_input(Value* initializer) {
  ++revision_;
  if (initializer->origin_ == Origin::input) return;
  if (!initializer->stored_) fail("{} is not an initializer", *initializer);
  initializer->origin_ = Origin::input;
  initializer->type_.contents.reset();
  inputs_.push_back(initializer);
}

void Graph::make_constant(Value* input) {
  ++revision_;
  if (!input->stored_) fail("{} has no default", *input);
  input->origin_ = Origin::initializer;
  input->type_ = Type::of(*input->stored_);
  std::erase(inputs_, input);
}

void Graph::store(Value* value, Tensor tensor) {
  ++revision_;
  const Type type = Type::of(tensor);
  if (value->producer_) fail("{} is computed, so it cannot store a tensor", *value);
  if (contradict(value->type_, type)) fail("{} is {}, not {}", *value, value->type_, type);
  if (value->origin_ != Origin::input) value->type_ = type;
  value->stored_ = std::move(tensor);
}

void Graph::add_output(Output output) {
  Value* value = output.value;
  if (!value) fail("output '{}' has no value", output.name);
  names_->outputs.try_emplace(output.name, outputs_.size());
  outputs_.push_back(std::move(output));
  output_use_positions_.emplace_back();
  link({nullptr, outputs_.size() - 1}, value);
}

void Graph::replace_output(size_t index, Value* value) {
  outputs_.at(index).carried.clear();
  unlink({nullptr, index});
  link({nullptr, index}, value);
}

void Graph::remove_output(std::string_view name) {
  const std::optional<size_t> index = output_index(name);
  if (!index) fail("there is no output '{}'", name);
  remove_outputs([&](const Output& output) { return &output == &outputs_[*index]; });
}

void Graph::remove_outputs(const std::function<bool(const Output&)>& is_unwanted) {
  std::vector<Output> wanted;
  std::ranges::copy_if(outputs_, std::back_inserter(wanted), std::not_fn(is_unwanted));
  for (size_t i = 0; i < outputs_.size(); ++i) unlink({nullptr, i});
  outputs_.clear();
  output_use_positions_.clear();
  names_->outputs.clear();
  for (Output& output : wanted) add_output(std::move(output));
}

void Graph::keep_first_outputs(size_t count) {
  remove_outputs([&](const Output& output) {
    return std::cmp_greater_equal(&output - outputs_.data(), count);
  });
}

Node* Graph::add_node(NodeSpec spec, Typing typing) {
  auto node = std::make_unique<Node>();
  node->def_ = registry_->find<OpDef>(spec.op);
  if (!node->def_) fail("there is no op named '{}'", spec.op);
  for (const auto& [name, value] : node->def_->defaults) {
    if (!spec.attributes.has(name)) spec.attributes.set(name, value);
  }
  while (!spec.inputs.empty() && !spec.inputs.back()) spec.inputs.pop_back();
  node->spec_ = std::move(spec);
  std::vector<Type> types;
  try {
    types = infer_call(*node->def_, signature_of(*node), typing);
    for (const std::string& name : stream_attributes(*node)) {
      if (!node->attributes().has(name)) node->spec_.attributes.set(name, new_stream());
      reserve_stream(node->attributes().integer(name));
    }
  } catch (const Error& error) {
    fail("{}: {}", *node, error.what());
  }
  return insert(std::move(node), std::move(types));
}

Node* Graph::add_foreign_node(NodeSpec spec, Foreign foreign) {
  auto node = std::make_unique<Node>();
  std::vector<Type> types(spec.outputs.size());
  node->spec_ = std::move(spec);
  node->foreign_ = std::move(foreign);
  return insert(std::move(node), std::move(types));
}

Node* Graph::add_copy(const Node& original, Values inputs) {
  NodeSpec spec = original.spec_;
  spec.inputs = std::move(inputs);
  Node* copy = add_foreign_node(std::move(spec), original.foreign_);
  copy->def_ = original.def_;
  copy->is_kept_ = original.is_kept_;
  for (const auto& output : original.owned_) {
    Value* result = copy->outputs_[output->slot_];
    result->name_ = output->name_;
    result->type_ = output->type_;
    result->carried_ = output->carried_;
  }
  return copy;
}

void Graph::set_foreign(Node* node, Foreign foreign, const Values& captured) {
  const size_t own = node->inputs().size() - node->foreign_.captures.size();
  for (size_t i = own; i < node->inputs().size(); ++i) unlink({node, i});
  node->spec_.inputs.resize(own + captured.size());
  node->use_positions_.resize(own + captured.size());
  for (size_t i = 0; i < captured.size(); ++i) link({node, own + i}, captured[i]);
  node->foreign_ = std::move(foreign);
  is_listed_in_order_ = is_tidy_ = false;
  ++revision_;
}

Node* Graph::insert(std::unique_ptr<Node> node, std::vector<Type> types) {
  ++revision_;
  node->index_ = nodes_.size();
  node->position_ = next_position_++;
  node->use_positions_.resize(node->inputs().size());
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    if (Value* input = node->input(i)) link({node.get(), i}, input);
  }
  node->outputs_.resize(node->spec_.outputs.size());
  for (size_t slot = 0; slot < node->outputs_.size(); ++slot) {
    if (node->spec_.outputs[slot]) add_result(node.get(), slot, std::move(types[slot]));
  }
  ++node_count_;
  is_tidy_ = false;
  return nodes_.emplace_back(std::move(node)).get();
}

Value* Graph::add_result(Node* node, size_t slot, Type type) {
  Value* value = node->owned_.emplace_back(std::make_unique<Value>()).get();
  value->type_ = std::move(type);
  value->producer_ = node;
  value->slot_ = slot;
  return node->outputs_[slot] = value;
}

Value* Graph::require_output(Node* node, size_t slot) {
  ++revision_;
  if (Value* present = node->output(slot)) return present;
  std::vector<Type> types = infer_call(*node->def_, signature_of(*node));
  if (slot >= types.size()) fail("{} has no output {}", *node, slot);
  node->outputs_.resize(std::max(node->outputs_.size(), slot + 1));
  node->spec_.outputs.resize(node->outputs_.size());
  node->spec_.outputs[slot] = true;
  return add_result(node, slot, std::move(types[slot]));
}

void Graph::keep(Node* node) { node->is_kept_ = true; }

void Graph::announce(const Change& change) const {
  if (watcher_) watcher_(change);
}

void Graph::place_at(Node* node, const Node& anchor) {
  node->position_ = anchor.position_;
  is_listed_in_order_ = is_tidy_ = false;
}

void Graph::erase(Node* node) {
  ++revision_;
  for (const auto& output : node->owned_) {
    if (!output->uses_.empty()) fail("cannot erase {}: {} is still read", *node, *output);
  }
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    if (node->input(i)) unlink({node, i});
  }
  node->spec_.inputs.clear();
  node_count_ -= node->erased_ ? 0 : 1;
  node->erased_ = true;
  is_tidy_ = false;
}

size_t Graph::release_unused() {
  if (!is_tidy_) tidy();
  return std::erase_if(sources_, [&](const auto& value) {
    const bool is_unused = value->constant() && value->uses_.empty();
    if (is_unused) names_->remove(value.get());
    return is_unused;
  });
}

void Graph::tidy() {
  const std::vector<Node*> order = nodes();
  if (order.size() != node_count_) fail("a node reads its own result, or that of an erased node");
  std::vector<std::unique_ptr<Node>> listed;
  for (Node* node : order) {
    listed.push_back(std::move(nodes_[std::exchange(node->index_, listed.size())]));
    node->depth_ = kDepthRoom;
    for (const Value* input : node->inputs()) {
      if (input && input->producer_)
        node->depth_ = std::max(node->depth_, input->producer_->depth_ + kDepthRoom);
    }
  }
  nodes_ = std::move(listed);
  is_listed_in_order_ = is_tidy_ = true;
}

size_t& Graph::use_position(Use use) {
  return (use.node ? use.node->use_positions_ : output_use_positions_)[use.index];
}

Value*& Graph::operand(Use use) {
  return use.node ? use.node->spec_.inputs[use.index] : outputs_[use.index].value;
}

void Graph::link(Use use, Value* value) {
  ++revision_;
  operand(use) = value;
  use_position(use) = value->uses_.size();
  value->uses_.push_back(use);
  if (use.node && value->producer_) deepen(use.node, value->producer_->depth_ + 1);
}

void Graph::unlink(Use use) {
  ++revision_;
  std::vector<Use>& uses = operand(use)->uses_;
  const size_t position = use_position(use);
  uses[position] = uses.back();
  use_position(uses[position]) = position;
  uses.pop_back();
}

void Graph::deepen(Node* node, size_t depth) {
  if (node->depth_ >= depth) return;
  // Shallowest first, so that each node is final by the time its readers are visited.
  using Entry = std::pair<size_t, Node*>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> changed;
  std::unordered_set<const Node*> queued{node};
  changed.emplace(node->depth_, node);
  node->depth_ = depth;
  while (!changed.empty()) {
    const Node* next = changed.top().second;
    changed.pop();
    for (const auto& output : next->owned_) {
      for (const Use& use : output->uses_) {
        if (!use.node || use.node->depth_ > next->depth_) continue;
        if (queued.insert(use.node).second) changed.emplace(use.node->depth_, use.node);
        use.node->depth_ = next->depth_ + 1;
      }
    }
  }
}

bool Graph::reaches(const Node* from, const Node* to) {
  std::vector<const Node*> pending{from};
  std::unordered_set<const Node*> seen;
  while (!pending.empty()) {
    const Node* node = pending.back();
    pending.pop_back();
    if (node == to) return true;
    if (node->depth_ >= to->depth_ || !seen.insert(node).second) continue;
    for (const auto& output : node->owned_) {
      for (const Use& use : output->uses_) {
        if (use.node) pending.push_back(use.node);
      }
    }
  }
  return false;
}

bool Graph::redirect(Use use, Value* value) {
  if (use.node && value->producer_ && reaches(use.node, value->producer_)) return false;
  unlink(use);
  link(use, value);
  if (use.node) is_listed_in_order_ = is_tidy_ = false;
  return true;
}

void Graph::replace_all_uses(Value* from, Value* to) {
  while (from != to && !from->uses_.empty()) {
    if (!redirect(from->uses_.back(), to)) fail("{} cannot replace {}: it reads it", *to, *from);
  }
}

void Graph::rename(Value* value, std::string name) {
  ++revision_;
  if (!value->producer_) names_->remove(value);
  value->name_ = std::move(name);
  if (!value->producer_) names_->add(value);
}
void Graph::rename(Node* node, std::string name) { node->spec_.name = std::move(name); }
void Graph::set_type(Value* value, Type type) {
  ++revision_;
  value->type_ = std::move(type);
}
void Graph::set_carried(Value* value, Value::Carried carried) {
  value->carried_ = std::move(carried);
}

int64_t Graph::new_stream() {
  // Scattered, because other runtimes seed weak generators with the id, plus one for each run.
  int64_t id = 0;
  do {
    id = static_cast<int64_t>((++streams_->drawn * 0x9e3779b97f4a7c15) >> 33);
  } while (!streams_->taken.insert(id).second);
  return id;
}

void Graph::reserve_stream(int64_t id) { streams_->taken.insert(id); }

}  // namespace solder
