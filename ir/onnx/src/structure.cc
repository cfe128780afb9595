// The order and the nesting of a model's nodes, before anything recurses over them.
#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <map>
#include <queue>
#include <utility>

#include "proto.h"
#include "solder/ir/limits.h"

namespace solder::proto {
namespace {

class Nesting {
 public:
  explicit Nesting(onnx::ModelProto& model)
      : most_nodes_(limits::expanded_nodes(model.graph().node_size())) {
    for (auto& function : *model.mutable_functions()) {
      const Key key{domain_of(function), function.name(), function.overload()};
      if (!functions_.try_emplace(key, &function).second)
        fail("function {} is defined twice", function.name());
    }
  }

  struct Extent {
    int64_t nodes = 0;
    int calls = 0;  ///< The longest chain of them.
  };

  Extent of(NodeList& nodes, int subgraphs, int calls) {
    if (subgraphs > limits::kSubgraphDepth)
      fail("its subgraphs nest more than {} deep", limits::kSubgraphDepth);
    Extent total;
    const auto add = [&](const Extent& part) {
      total = {total.nodes + part.nodes, std::max(total.calls, part.calls)};
      if (total.nodes > most_nodes_)
        fail("with its functions expanded it has more than {} nodes", most_nodes_);
      if (calls + total.calls > limits::kCallDepth)
        fail("its functions nest more than {} deep", limits::kCallDepth);
    };
    for (onnx::NodeProto& node : nodes) {
      add({1});
      for_each_subgraph(node, [&](onnx::GraphProto& graph) {
        add(of(*graph.mutable_node(), subgraphs + 1, calls));
      });
      const auto callee = functions_.find({domain_of(node), node.op_type(), node.overload()});
      if (callee != functions_.end()) add(of_call(callee->second, calls));
    }
    return total;
  }

 private:
  using Key = std::tuple<std::string, std::string, std::string>;
  struct Function {
    onnx::FunctionProto* proto;
    bool is_begun = false;
    std::optional<Extent> extent;
  };

  static std::string domain_of(const auto& x) {
    return is_standard_domain(x.domain()) ? "" : x.domain();
  }

  Extent of_call(Function& function, int calls) {
    if (function.extent) return *function.extent;
    if (std::exchange(function.is_begun, true))
      fail("function {} calls itself", function.proto->name());
    const Extent body = of(*function.proto->mutable_node(), 0, calls + 1);
    return function.extent.emplace(body.nodes, body.calls + 1);
  }

  int64_t most_nodes_;
  std::map<Key, Function> functions_;
};

void sort_list(NodeList& nodes) {
  absl::flat_hash_map<std::string_view, int> producers(2 * static_cast<size_t>(nodes.size()));
  for (int i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].output()) producers.try_emplace(name, i);
  }
  producers.erase("");
  std::vector<std::vector<int>> readers(nodes.size());
  std::vector<int> waiting(nodes.size());
  bool is_sorted = true;
  for (int i = 0; i < nodes.size(); ++i) {
    const auto read = [&](const std::string& name) {
      const auto found = producers.find(name);
      if (found == producers.end()) return;
      readers[found->second].push_back(i);
      ++waiting[i];
      is_sorted = is_sorted && found->second < i;
    };
    std::ranges::for_each(nodes[i].input(), read);
    for_each_subgraph(
        nodes[i], [&](onnx::GraphProto& graph) { std::ranges::for_each(free_names(graph), read); });
  }
  if (is_sorted) return;

  std::priority_queue<int, std::vector<int>, std::greater<>> ready;
  for (int i = 0; i < nodes.size(); ++i) {
    if (waiting[i] == 0) ready.push(i);
  }
  NodeList sorted;
  while (!ready.empty()) {
    const int next = ready.top();
    ready.pop();
    sorted.Add(std::move(nodes[next]));
    for (const int reader : readers[next]) {
      if (--waiting[reader] == 0) ready.push(reader);
    }
  }
  for (int i = 0; i < nodes.size(); ++i) {
    if (waiting[i] == 0) continue;
    fail("{} node '{}' depends on a cycle of nodes", nodes[i].op_type(),
         nodes[i].name().empty() && nodes[i].output_size() > 0 ? nodes[i].output(0)
                                                               : nodes[i].name());
  }
  nodes.Swap(&sorted);
}

}  // namespace

void check_nesting(onnx::ModelProto& model) {
  Nesting nesting(model);
  nesting.of(*model.mutable_graph()->mutable_node(), 0, 0);
  for (auto& function : *model.mutable_functions()) nesting.of(*function.mutable_node(), 0, 1);
}

void drop_uncalled_functions(onnx::ModelProto& model) {
  using Key = std::tuple<std::string, std::string, std::string>;
  google::protobuf::RepeatedPtrField<onnx::FunctionProto> functions;
  functions.Swap(model.mutable_functions());
  std::map<Key, onnx::FunctionProto*> uncalled;
  for (auto& f : functions) uncalled[{f.domain(), f.name(), f.overload()}] = &f;
  const std::function<void(onnx::NodeProto&)> follow = [&](const onnx::NodeProto& node) {
    if (const auto callee = uncalled.extract({node.domain(), node.op_type(), node.overload()}))
      for_each_node_in(*callee.mapped()->mutable_node(), follow);
  };
  for_each_node(model, follow);
  for (auto& f : functions) {
    if (!uncalled.contains({f.domain(), f.name(), f.overload()}))
      model.mutable_functions()->Add(std::move(f));
  }
}

void sort_nodes(onnx::ModelProto& model) {
  // Inner lists first: what a subgraph captures is known only once it is in order.
  std::vector<NodeList*> lists;
  for_each_node_list(model, [&](NodeList& nodes) { lists.push_back(&nodes); });
  std::for_each(lists.rbegin(), lists.rend(), [](NodeList* nodes) { sort_list(*nodes); });
}

}  // namespace solder::proto
