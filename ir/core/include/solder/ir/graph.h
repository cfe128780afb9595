#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "solder/ir/attributes.h"
#include "solder/ir/registry.h"
#include "solder/ir/state_table.h"
#include "solder/ir/type.h"

namespace solder {

class Node;
struct OpDef;

/// Input `index` of `node`, or with a null node, the graph's output `index`.
struct Use {
  Node* node = nullptr;
  size_t index = 0;
};

enum class Origin : uint8_t {
  computed,
  input,        ///< Given at run time. A stored tensor is only its default.
  initializer,  ///< A constant that may be a weight.
  literal,      ///< A constant that is part of the program.
  opaque,       ///< Stored in a form that Solder only carries: strings, sparse tensors.
};

/// A tensor in the graph, defined once. Like `Node`, it changes only through its `Graph`.
class Value {
 public:
  /// Serialized parts of the file that Solder carries without reading.
  struct Carried {
    std::string value_info;
    std::string tensor;
  };

  /// May be empty; saving makes names unique.
  const std::string& name() const { return name_; }
  const Type& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  Origin origin() const { return origin_; }
  Node* producer() const { return producer_; }
  /// Which output of its producer this is.
  size_t slot() const { return slot_; }
  std::span<const Use> uses() const { return uses_; }
  bool is_output() const;
  /// The tensor in the file, if any: a constant, or an input's default.
  const Tensor* stored() const { return stored_ ? &*stored_ : nullptr; }
  /// The tensor, if it is the same on every run.
  const Tensor* constant() const { return origin_ == Origin::input ? nullptr : stored(); }
  /// The number, if this is a numeric constant of one element.
  std::optional<double> scalar() const;
  const Carried& carried() const { return carried_; }

 private:
  friend class Graph;
  std::string name_;
  Type type_;
  Origin origin_ = Origin::computed;
  Node* producer_ = nullptr;
  size_t slot_ = 0;
  std::vector<Use> uses_;
  std::optional<Tensor> stored_;
  Carried carried_;
};

using Values = std::vector<Value*>;
/// For each slot, whether it is present.
using Slots = std::vector<bool>;

/// Everything that a node is made from.
struct NodeSpec {
  std::string op;
  Values inputs;  ///< Null where an optional input is absent.
  Attributes attributes;
  Slots outputs = {true};
  std::string name;
  std::string carried;  ///< Serialized parts of the file that Solder carries without reading.
};

/// A subgraph of an If, a Loop or a Scan. Copies of a node share it; `edit_bodies` changes it.
struct Body {
  /// What the body has been told of an outer value.
  struct Capture {
    Type type;
    std::optional<Tensor> tensor;
  };

  std::string attribute;
  /// Its own inputs come first. An outer value is a further input or a constant, under the name by
  /// which the node captures it.
  std::shared_ptr<const Graph> graph;
  size_t own_inputs = 0;
  std::map<std::string, Capture, std::less<>> captures;
  /// The types of the node's own inputs, once its types follow from those and from `captures`.
  std::optional<std::vector<Type>> operands;

  /// Whether that value of `graph` stands for an outer one.
  bool is_capture(const Value& value) const;
};

/// What a node of an op with no definition needs beyond its `NodeSpec`.
struct Foreign {
  std::string domain;
  /// The names by which its subgraphs read outer values, sorted. Those values are its last inputs.
  std::vector<std::string> captures;
  /// All of its subgraphs, or none if they are among its carried parts.
  std::vector<Body> bodies;
};

class Node {
 public:
  const std::string& op() const { return spec_.op; }
  const std::string& name() const { return spec_.name; }
  /// Null for an op that Solder does not understand. No rule matches such a node.
  const OpDef* def() const { return def_; }
  bool is(std::string_view op) const { return def_ != nullptr && spec_.op == op; }
  /// Defaults are filled in.
  const Attributes& attributes() const { return spec_.attributes; }
  /// Absent operands are null, and so is any beyond the last.
  const Values& inputs() const { return spec_.inputs; }
  const Values& outputs() const { return outputs_; }
  Value* input(size_t i) const { return i < spec_.inputs.size() ? spec_.inputs[i] : nullptr; }
  Value* output(size_t i = 0) const { return i < outputs_.size() ? outputs_[i] : nullptr; }
  const NodeSpec& spec() const { return spec_; }
  const Foreign& foreign() const { return foreign_; }
  /// The value that its subgraphs read by that name.
  Value* captured(std::string_view name) const;
  /// An erased node stays valid, with no inputs, until `Graph::release_unused`.
  bool erased() const { return erased_; }
  /// Whether rewrites are to leave it alone.
  bool is_kept() const { return is_kept_; }

 private:
  friend class Graph;
  NodeSpec spec_;
  Foreign foreign_;
  const OpDef* def_ = nullptr;
  Values outputs_;
  std::vector<std::unique_ptr<Value>> owned_;
  std::vector<size_t> use_positions_;  // Of each input, in its value's use list.
  size_t index_ = 0;                   // In the graph's list.
  size_t position_ = 0;                // Orders nodes where their edges leave a choice.
  size_t depth_ = 0;                   // Greater than that of every producer.
  bool erased_ = false;
  bool is_kept_ = false;
};

/// For messages: "Add node 'name'", "'name'".
std::string to_string(const Node& node);
std::string to_string(const Value& value);
/// Its name, or else that of its first output that has one, or else what messages call it.
std::string label_of(const Node& node);

/// A rewrite as it takes effect: readers have their new values, and the old nodes are still there.
struct Change {
  std::string_view rule;  ///< May be empty.
  std::span<Node* const> removed, added;
  std::span<const std::pair<Value*, Value*>> replaced;  ///< Old and new.
  const Graph* body = nullptr;  ///< Where it is, if not in the graph that is watched.
};

/// `later` is for a node whose operands have no shapes yet. If its op needs them, its results have
/// no types until `infer_types`.
enum class Typing : uint8_t { now, later };

/// A model: an acyclic graph in SSA form with use lists. Its operations keep it so, or throw.
class Graph {
 public:
  struct Output {
    std::string name;
    Value* value = nullptr;
    std::string carried;  ///< The declaration in the file.
    bool listed = true;   ///< False if only the file's carried parts read it.
  };
  struct Header {
    std::string name = "main";
    int opset = 17;
    bool external_data = false;      ///< Whether large tensors are saved beside the model.
    bool inlines_functions = false;  ///< Whether it is saved with no functions.
    bool drops_uncalled = false;     ///< Whether it is saved with only the functions it calls.
    std::string carried;             ///< The rest of the file: metadata, functions, other opsets.
    /// The model's file and then its data files, if it was loaded. Saving spares them.
    std::vector<std::string> files;
    int loaded_opset = 0;  ///< The file's own, which loading may have raised.
    StateTable state;
    /// In a body, the elements of the constants that another graph reads too.
    std::set<const void*> shared_tensors;
  };

  explicit Graph(const Registry& registry = default_registry());
  /// Copies share stored tensors and nothing else.
  Graph(const Graph& other);
  Graph(Graph&& other) noexcept;
  Graph& operator=(Graph other) noexcept;
  ~Graph();

  const Registry& registry() const { return *registry_; }
  Header& header() { return header_; }
  const Header& header() const { return header_; }
  const Values& inputs() const { return inputs_; }
  const std::vector<Output>& outputs() const { return outputs_; }
  /// Where the output of that name is among them. Empty if there is none.
  std::optional<size_t> output_index(std::string_view name) const;
  bool has_output(std::string_view name) const { return output_index(name).has_value(); }
  /// Every value that no node computes, inputs included.
  Values sources() const;
  /// Producers come before their readers; otherwise nodes keep their order.
  std::vector<Node*> nodes() const;
  size_t node_count() const { return node_count_; }
  /// The output or value of that name, or null.
  Value* find(std::string_view name) const;
  /// The same, among the values that no node computes.
  Value* find_source(std::string_view name) const;

  Value* add_input(std::string name, Type type);
  Value* add_initializer(std::string name, Tensor tensor);
  Value* add_literal(Tensor tensor);
  Value* add_opaque(std::string name, Type type);
  /// Lists an initializer as an input, so that it stops being a constant.
  void make_input(Value* initializer);
  /// The reverse, for an input with a default.
  void make_constant(Value* input);
  /// Replaces the tensor of an initializer, or an input's default.
  void store(Value* value, Tensor tensor);

  void add_output(std::string name, Value* value) { add_output({std::move(name), value}); }
  void add_output(Output output);
  /// It keeps its name and its place, but not the file's declaration of it.
  void replace_output(size_t index, Value* value);
  void remove_output(std::string_view name);
  /// Takes as long as removing one.
  void remove_outputs(const std::function<bool(const Output&)>& is_unwanted);
  void keep_first_outputs(size_t count);

  /// Adds a node of a registered op, and infers its outputs' types.
  Node* add_node(NodeSpec spec, Typing typing = Typing::now);
  /// Adds a node that Solder only carries. Its outputs have unknown types.
  Node* add_foreign_node(NodeSpec spec, Foreign foreign);
  /// Adds a node like one of any graph, on other inputs. It infers nothing: the outputs have the
  /// types and names of the original's.
  Node* add_copy(const Node& original, Values inputs);
  /// Gives a node other subgraphs. `captured` has a value for each of `foreign.captures`.
  void set_foreign(Node* node, Foreign foreign, const Values& captured);
  /// Output `slot` of `node`, which gains it if need be.
  Value* require_output(Node* node, size_t slot);
  void keep(Node* node);
  /// Lists `node` where `anchor` is listed, as far as its inputs allow.
  void place_at(Node* node, const Node& anchor);
  /// None of its outputs may have a use.
  void erase(Node* node);
  /// Frees erased nodes, and constants with no use. Returns the number of those constants.
  size_t release_unused();

  /// Points a use at `value`. Returns false, changing nothing, if that would close a cycle.
  [[nodiscard]] bool redirect(Use use, Value* value);
  void replace_all_uses(Value* from, Value* to);

  void rename(Value* value, std::string name);
  void rename(Node* node, std::string name);
  void set_type(Value* value, Type type);
  void set_carried(Value* value, Value::Carried carried);

  /// A dropout stream id that no node of this graph has, the same on every load of one file.
  int64_t new_stream();
  void reserve_stream(int64_t id);

  /// `watcher`, which may be empty, hears of each change that is announced. Copies have none.
  void watch(std::function<void(const Change&)> watcher) { watcher_ = std::move(watcher); }
  void announce(const Change& change) const;

  /// It grows with each change to the nodes, the values or the outputs.
  size_t revision() const { return revision_; }
  /// Throws if use lists, order, names or types are inconsistent.
  void verify() const;

 private:
  Value* add_source(std::string name, Type type, Origin origin, std::optional<Tensor> tensor);
  Node* insert(std::unique_ptr<Node> node, std::vector<Type> types);
  static Value* add_result(Node* node, size_t slot, Type type);
  size_t& use_position(Use use);
  Value*& operand(Use use);
  void link(Use use, Value* value);
  void unlink(Use use);
  /// Frees erased nodes, lists the others in order, and spaces their depths.
  void tidy();
  static bool reaches(const Node* from, const Node* to);
  static void deepen(Node* node, size_t depth);

  struct Streams;
  struct Names;
  const Registry* registry_;
  Header header_;
  std::vector<std::unique_ptr<Value>> sources_;
  std::vector<std::unique_ptr<Node>> nodes_;
  Values inputs_;
  std::vector<Output> outputs_;
  std::vector<size_t> output_use_positions_;
  std::unique_ptr<Streams> streams_;
  std::unique_ptr<Names> names_;
  std::function<void(const Change&)> watcher_;
  size_t node_count_ = 0;
  size_t next_position_ = 0;
  size_t revision_ = 0;
  bool is_listed_in_order_ = true;  // Then `nodes` need not sort them.
  bool is_tidy_ = true;             // No node has changed since `tidy`.
};

/// Erases the nodes and constants that no output depends on; returns the number of nodes.
/// A kept node stays, and so does one of an unknown domain, since it may have an effect.
size_t remove_dead_code(Graph& graph);

/// Infers types again, after a change that may have made more of them known.
void infer_types(Graph& graph);
/// The same for one node, which must have a definition.
void infer_types(Graph& graph, const Node& node);

/// With those in bodies, each after the node that holds it.
std::vector<const Node*> all_nodes(const Graph& graph);

/// One line for each node, for people to read. Large tensors are left out.
std::string to_string(const Graph& graph);
/// The same for Graphviz.
std::string to_dot(const Graph& graph);
/// Its op, with the attributes that are not at their defaults.
std::string call_text(const Node& node);

}  // namespace solder
