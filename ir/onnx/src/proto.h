#pragma once

// Everything that touches protobuf lives in this folder: its headers are slow to compile.

#include <onnx/onnx_pb.h>

#include <clocale>
#include <filesystem>
#include <functional>
#include <set>
#include <string>

#include "solder/ir/file.h"
#include "solder/ir/op.h"

namespace onnx {
class ISchemaRegistry;
}

namespace solder::proto {

inline constexpr const char* kDomain = "solder";
inline constexpr int kOldestOpset = 13;
/// The attributes in which a call of a `solder` function names the operands that it passes.
inline constexpr const char* kInputNames = "inputs";
inline constexpr const char* kOutputNames = "outputs";

inline bool is_standard_domain(std::string_view domain) {
  return domain.empty() || domain == "ai.onnx";
}

// convert.cc

DType to_dtype(int64_t number);
/// Whether `Tensor` can hold it.
bool is_plain(const onnx::TensorProto& tensor);
/// Moves the elements out, leaving only name and metadata.
Tensor take_tensor(onnx::TensorProto& proto);
/// Only its type and sizes.
void put_layout(const Tensor& tensor, onnx::TensorProto& proto);
void put_tensor(const Tensor& tensor, onnx::TensorProto& proto);
Type read_type(const onnx::TypeProto& proto);
void put_type(const Type& type, onnx::TypeProto& proto);
/// Empty for what `Attribute` cannot hold.
std::optional<Attribute> read_attribute(const onnx::AttributeProto& proto);
void put_attribute(const std::string& name, const Attribute& attribute, onnx::NodeProto& node);

/// A node that Solder only carries, with operands named x0, x1… and y0, y1….
onnx::NodeProto call_of(const Node& node);

template <class Message>
Message parsed(const std::string& bytes) {
  Message message;
  if (!message.ParseFromString(bytes)) fail("a carried {} is damaged", message.GetTypeName());
  return message;
}

/// A message of libonnx as one line, without any assertion or source file that it cites.
std::string one_line(std::string_view message);

/// libonnx reads numbers in the thread's locale, where the decimal point may be a comma. While this
/// lasts, it is a point.
class PlainNumbers {
 public:
  PlainNumbers();
  PlainNumbers(const PlainNumbers&) = delete;
  PlainNumbers& operator=(const PlainNumbers&) = delete;
  ~PlainNumbers();

 private:
  locale_t before_;
};

// walk.cc

using Names = std::set<std::string, std::less<>>;

void for_each_subgraph(onnx::NodeProto& node, const std::function<void(onnx::GraphProto&)>& visit);
/// The main graph, the training graphs and every subgraph, those in functions included.
void for_each_graph(onnx::ModelProto& model, const std::function<void(onnx::GraphProto&)>& visit);
using NodeList = google::protobuf::RepeatedPtrField<onnx::NodeProto>;
/// The nodes of each graph and function of the model, at any depth.
void for_each_node_list(onnx::ModelProto& model, const std::function<void(NodeList&)>& visit);
/// Every node of the model: in its graph, its subgraphs, its functions and its training graphs.
void for_each_node(onnx::ModelProto& model, const std::function<void(onnx::NodeProto&)>& visit);
/// Each of `nodes`, and after it those in its subgraphs.
void for_each_node_in(NodeList& nodes, const std::function<void(onnx::NodeProto&)>& visit);
void for_each_tensor(onnx::ModelProto& model, const std::function<void(onnx::TensorProto&)>& visit);
/// Every mention of a value's name in `graph`, at any depth, and whether it defines that name.
void for_each_name(onnx::GraphProto& graph,
                   const std::function<void(std::string&, bool defines)>& visit);
/// The names that `graph` reads from the graphs around it.
Names free_names(onnx::GraphProto& graph);

// structure.cc

/// Throws if subgraphs or calls nest too deep, or the calls stand for too many nodes.
void check_nesting(onnx::ModelProto& model);
/// Puts each node after those that it reads, and otherwise keeps their order.
void sort_nodes(onnx::ModelProto& model);
void drop_uncalled_functions(onnx::ModelProto& model);

// schemas.cc

/// ONNX's, and in the standard domain also ONNX Runtime's own ops. Any node fits an op that no
/// opset has; an op that only a later opset has is missing.
const onnx::ISchemaRegistry& readable_schemas();

// opsets.cc

/// The opset of the standard domain, or 0.
int standard_opset(const onnx::ModelProto& model);
/// Brings the model and its functions to one opset, `kOldestOpset` or later, and to an IR version
/// in which a weight need not be an input. Refuses an opset that is too new.
void accept_opset(onnx::ModelProto& model);
/// Declares `opset`, and respells the carried nodes whose ops have changed on the way.
void declare_opset(onnx::ModelProto& model, int opset);
/// Replaces each call of a model-local function by its body.
void inline_functions(onnx::ModelProto& model);
/// From the spelling of `opset` to the one that passes see, and back.
void to_one_spelling(NodeSpec& spec, Graph& graph);
void to_opset_spelling(NodeSpec& spec, int opset);

// Weights, by name, that are kept out of a model's proto so as not to be copied. Their initializers
// are there, with no elements.
using Detached = Tensors;

// external_data.cc

struct ExternalData {
  bool is_used = false;
  Detached mapped;
};
/// Takes the location of a data file, relative to the model.
using DataOpener = std::function<MappedFile(const std::filesystem::path&)>;
/// Maps the large external initializers, and reads any other external tensor into the model.
ExternalData open_external_data(onnx::ModelProto& model, const DataOpener& open);

using Sink = std::function<void(std::string_view)>;
/// Hands the bytes of each weight to `write`, and points its initializer at them, in `location`.
void write_external_data(onnx::ModelProto& model, const Detached& weights,
                         const std::string& location, const Sink& write);
/// Each mention of a data file.
std::vector<std::string*> data_locations(onnx::ModelProto& model);

// inference.cc

/// The types that libonnx infers for nodes that Solder has no definition for.
class ForeignTypes {
 public:
  explicit ForeignTypes(const onnx::ModelProto& model);

  /// One for each output. `inputs` has those of `node`, and the values that it captures.
  std::vector<Type> infer(const onnx::NodeProto& node, const Values& inputs);

 private:
  onnx::ModelProto scratch_;
  std::map<std::string, onnx::TypeProto> containers_;  // Of the values that are not tensors.
};

// io.cc

inline constexpr size_t kLargestProto = INT32_MAX;
/// As text or binary, whichever it is, with any external data left where it is.
onnx::ModelProto read_model(const std::filesystem::path& path);

// import.cc, export.cc, text.cc

Graph import_model(onnx::ModelProto model, const Registry& registry, const Detached& weights = {});
/// With `weights`, the large initializers are detached.
onnx::ModelProto export_model(const Graph& graph, Detached* weights = nullptr);
onnx::ModelProto parse_text(std::string_view text);
std::string print_text(onnx::ModelProto model);

}  // namespace solder::proto
