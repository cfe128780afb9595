// What the Python package is built on. Each call that works lets other threads run.
#include <algorithm>

#include "bindings.h"
#include "solder/ir/bodies.h"
#include "solder/ir/file.h"
#include "solder/ir/io.h"
#include "solder/passes/precision.h"
#include "solder/passes/rule.h"
#include "solder/passes/training.h"
#include "solder/runtime/optimize.h"
#include "solder/runtime/version.h"

namespace solder::python {
namespace {

using PassOptions =
    std::map<std::string, std::variant<int64_t, double, std::string, Ints, std::vector<float>>>;
using PassSpec = std::pair<std::string, PassOptions>;

Tensor host_tensor(const ExternalData& external) {
  if (external.device != "cpu")
    fail("inputs for verifying must be on cpu, but one is on {}", external.device);
  const size_t count = byte_size(external.dtype, external.sizes);
  return {external.dtype, external.sizes,
          count > 0 ? std::string(static_cast<const char*>(external.data), count) : ""};
}

Tensors tensors_of(const Arrays& arrays) {
  Tensors tensors;
  for (const auto& [name, array] : arrays)
    tensors[name] = host_tensor(external_of(array.first, array.second));
  return tensors;
}

std::vector<Pass> passes_of(const std::vector<PassSpec>& specs) {
  std::vector<Pass> passes;
  for (const auto& [name, given] : specs) {
    Attributes options;
    for (const auto& [key, value] : given)
      options.set(key, std::visit([](const auto& v) { return Attribute(v); }, value));
    passes.push_back(new_pass(name, options));
  }
  return passes;
}

auto told(const Verdict& v) {
  constexpr const char* kKinds[] = {"agree", "differ", "unverified"};
  const Difference& d = v.difference;
  return std::tuple(std::string(kKinds[static_cast<int>(v.kind)]),
                    v.kind == Verdict::Kind::unverified ? v.reason : to_string(d), d.output,
                    d.largest, d.relative_l2, d.relative_absolute,
                    v.kind == Verdict::Kind::unverified ? "" : to_string(v.judge));
}

void bind_graphs(nb::module_& m) {
  nb::class_<Graph>(m, "Graph")
      .def_static(
          "load", [](const std::filesystem::path& path) { return load_model(path); }, Released())
      .def_static("deserialize",
                  [](const nb::bytes& bytes) {
                    const std::string_view view = bytes_in(bytes);
                    const nb::gil_scoped_release released;
                    return deserialize_model(view);
                  })
      .def("save", &save_model, Released())
      .def("serialize", [](const Graph& graph) {
        const std::string bytes = (nb::gil_scoped_release(), serialize_model(graph));
        return nb::bytes(bytes.data(), bytes.size());
      });
  nb::class_<ModelFile>(m, "File")
      .def(nb::init<const std::filesystem::path&>(), Released())
      .def_static("from_bytes",
                  [](const nb::bytes& bytes) { return ModelFile::from_bytes(bytes_in(bytes)); })
      .def("load", [](const ModelFile& file) { return file.load(); }, Released());
  m.def("check_passes", [](const std::vector<PassSpec>& specs) { passes_of(specs); });
  m.def(
      "apply",
      [](Graph& graph, const std::vector<PassSpec>& specs) {
        std::map<std::string, size_t> rewrites;
        for (const PassReport& report : PassManager(passes_of(specs)).apply(graph))
          rewrites[report.pass] += report.rewrites;
        return rewrites;
      },
      Released());
  m.def(
      "optimize",
      [](Graph& graph, const ModelFile& source, const std::filesystem::path& output,
         const std::optional<std::filesystem::path>& rules, const Names& skip, const Names& keep,
         bool freezes, const Arrays& inputs, std::string_view precision, std::string_view target,
         int opset, const std::string& device, std::optional<double> rtol) {
        if (freezes) freeze_defaults(graph);
        keep_nodes(graph, keep);
        const OptimizeReport report = optimize(
            graph,
            {.passes = default_passes(rules ? parse_rules(read_file(*rules)) : std::vector<Pass>()),
             .conversions = precision_passes(precision),
             .skipped = skip,
             .target = target_named(target),
             .opset = opset,
             .device = device.empty() ? nullptr : make_device(device),
             .rtol = rtol,
             .inputs = tensors_of(inputs),
             .source = source,
             .output = output});
        auto result = told(report.verdict);
        if (const auto& culprit = report.culprit) {
          std::get<1>(result) += str("; the first wrong step is {}{}{}", *culprit,
                                     culprit->nodes.empty() ? "" : ", at ", join(culprit->nodes));
        }
        return std::pair(result, report.is_rejected);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), Released());
  m.def(
      "verify",
      [](const ModelFile& first, const ModelFile& second, const Arrays& inputs, int steps,
         std::optional<double> rtol, std::optional<double> atol, std::string_view device) {
        const Graph a = first.load();
        const Graph b = second.load();
        const VerifyOptions options{.inputs = tensors_of(inputs),
                                    .steps = steps,
                                    .tolerance = Tolerance::of(a, b, rtol, atol),
                                    .original_file = first,
                                    .changed_file = second};
        return told(verify(a, b, make_device(device), options));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(),
      Released());
}

}  // namespace
}  // namespace solder::python

NB_MODULE(_core, m) {  // NOLINT: the macro's names are Python's.
  const nanobind::exception<solder::Error> error(m, "Error");
  m.def("version", [] { return to_string(solder::version()); });
  solder::python::bind_graphs(m);
  solder::python::bind_predictor(m);
  solder::python::bind_planning(m);
  solder::python::bind_training(m);
}
