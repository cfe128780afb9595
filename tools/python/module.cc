// What the Python package is built on. Each call that works lets other threads run.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "solder/ir/file.h"
#include "solder/ir/io.h"
#include "solder/passes/precision.h"
#include "solder/passes/rule.h"
#include "solder/passes/training.h"
#include "solder/runtime/dlpack.h"
#include "solder/runtime/trainer.h"
#include "solder/runtime/version.h"

namespace solder::python {
namespace {

namespace nb = nanobind;
using Released = nb::call_guard<nb::gil_scoped_release>;
using Names = std::vector<std::string>;
using Array = nb::ndarray<nb::ro>;
using Arrays = std::map<std::string, std::pair<Array, bool>>;
using PassOptions =
    std::map<std::string, std::variant<int64_t, double, std::string, Ints, std::vector<float>>>;
using PassSpec = std::pair<std::string, PassOptions>;

std::string_view bytes_in(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

/// NumPy can hand bfloat16 over only as uint16.
ExternalData external_of(const Array& array, bool is_bfloat16) {
  const auto [code, bits, lanes] = array.dtype();
  ExternalData external =
      from_dlpack({.data = const_cast<void*>(array.data()),
                   .device = {static_cast<DLDeviceType>(array.device_type()), array.device_id()},
                   .ndim = static_cast<int>(array.ndim()),
                   .dtype = {code, bits, lanes},
                   .shape = const_cast<int64_t*>(array.shape_ptr()),
                   .strides = const_cast<int64_t*>(array.stride_ptr())});
  if (is_bfloat16) external.dtype = DType::bfloat16;
  return external;
}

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

Optimizer optimizer_named(std::string_view name, double rate) {
  if (name != "sgd" && name != "adamw")
    fail("unknown optimizer '{}'; choose from sgd, adamw", name);
  return {name == "sgd" ? Optimizer::Kind::sgd : Optimizer::Kind::adamw, rate};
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
  m.def(
      "grad",
      [](Graph& graph, const std::string& loss, const Names& parameters, std::string_view optimizer,
         double rate) {
        differentiate(graph, {loss, parameters});
        if (!optimizer.empty()) add_optimizer(graph, optimizer_named(optimizer, rate));
      },
      Released());
}

/// The caller keeps the arrays alive, and may have mapped them.
Tensors views_of(const Arrays& arrays) {
  Tensors tensors;
  for (const auto& [name, array] : arrays) {
    const ExternalData external = external_of(array.first, array.second);
    if (external.device != "cpu")
      fail("data must be on cpu, but '{}' is on {}", name, external.device);
    const std::shared_ptr<char> bytes(std::shared_ptr<void>(),
                                      static_cast<char*>(const_cast<void*>(external.data)));
    tensors[name] = {external.dtype, external.sizes, bytes,
                     byte_size(external.dtype, external.sizes)};
  }
  return tensors;
}

TrainOptions training_options_of(const nb::dict& given, const Graph& model) {
  const auto get = [&]<class T>(const char* name, T& value) {
    const bool is_mistaken_text = std::is_arithmetic_v<T> && nb::isinstance<nb::str>(given[name]);
    if (!given[name].is_none() && (is_mistaken_text || !nb::try_cast(given[name], value)))
      throw nb::type_error(str("{} has the wrong type", name).c_str());
    return !given[name].is_none();
  };
  const auto text = [&](const char* name, std::string usual) { return get(name, usual), usual; };
  TrainOptions options{.gradient = {text("loss", "")},
                       .schedule = {.decay = Schedule::decay_named(text("decay", "none"))},
                       .conversions = precision_passes(text("precision", "fp32")),
                       .collective = mpi_world()};
  if (const auto kind = loss_kind_named(options.gradient.loss);
      kind && !model.find(options.gradient.loss)) {
    AppendedLoss& loss =
        options.appended.emplace(*kind, text("loss_output", ""), text("labels", "labels"));
    get("ignore_index", loss.ignore_index);
    if (int64_t axis = 0; get("class_axis", axis)) loss.class_axis = axis;
  }
  Optimizer optimizer = optimizer_named(text("optimizer", "sgd"), Optimizer().learning_rate);
  const std::array is_set = {!given["optimizer"].is_none(), get("lr", optimizer.learning_rate),
                             get("momentum", optimizer.momentum),
                             get("weight_decay", optimizer.weight_decay),
                             get("clip_norm", optimizer.clip_norm)};
  if (std::ranges::count(is_set, true) > 0) options.optimizer = optimizer;
  get("params", options.gradient.parameters);
  get("freeze", options.gradient.frozen);
  get("warmup", options.schedule.warmup_steps);
  get("decay_steps", options.schedule.total_steps);
  get("batch_size", options.batch_size);
  get("accumulate", options.accumulate);
  get("shuffle", options.shuffles);
  get("seed", options.seed);
  DeviceOptions device;
  get("threads", device.threads);
  get("device_id", device.id);
  options.device = make_device(text("device", "cpu"), device);
  return options;
}

void bind_trainer(nb::module_& m) {
  nb::class_<Trainer>(m, "Trainer")
      .def("step", &Trainer::step, Released())
      .def("steps_done", &Trainer::steps_done)
      .def("steps_per_epoch", &Trainer::steps_per_epoch)
      .def("next_rows", &Trainer::next_rows)
      .def(
          "evaluate",
          [](Trainer& trainer, const Arrays& data) {
            const auto [loss, accuracy] = trainer.evaluate(views_of(data));
            return std::pair(loss, accuracy);
          },
          Released())
      .def("trained_model", &Trainer::trained_model, Released())
      .def("save_checkpoint", &Trainer::save_checkpoint, Released())
      .def("resume", &Trainer::resume, Released())
      .def("parameters", &Trainer::parameters)
      .def("notes", &Trainer::notes);
  m.def("create_trainer", [](const Graph& model, const Arrays& data, const nb::dict& given) {
    TrainOptions options = training_options_of(given, model);
    const nb::gil_scoped_release released;
    return Trainer(model, views_of(data), std::move(options));
  });
  m.def("set_evaluation_mode", set_evaluation_mode);
  m.def("rank", [] { return mpi_world() ? mpi_world()->rank() : 0; });
}

void bind_predictor(nb::module_& m) {
  nb::class_<Handle>(m, "Handle")
      .def("dtype", [](const Handle& handle) { return to_string(handle.dtype()); })
      .def("shape", &Handle::shape)
      .def("reset", &Handle::reset)
      .def(
          "set",
          [](Handle& handle, const Array& array, bool is_bfloat16, bool copies_from_cpu) {
            const ExternalData external = external_of(array, is_bfloat16);
            if (!copies_from_cpu || external.device != "cpu")
              return handle.share_external_data(external);
            handle.reshape(external.sizes);
            handle.copy_from_cpu(external.dtype, external.data, array.size());
          },
          Released())
      .def(
          "read",
          [](const Handle& handle,
             const nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>& bytes) {
            handle.copy_to_cpu(handle.dtype(), bytes.data(),
                               bytes.size() / byte_size(handle.dtype(), {}));
          },
          Released());
  nb::class_<Predictor>(m, "Predictor")
      .def("input_names", &Predictor::input_names)
      .def("output_names", &Predictor::output_names)
      .def("input", &Predictor::input)
      .def("output", &Predictor::output)
      .def("stream", [](const Predictor& p) { return reinterpret_cast<uintptr_t>(p.stream()); })
      .def("run", &Predictor::run, Released())
      .def("clone", &Predictor::clone, Released());
  m.def("create_predictor",
        [](const std::filesystem::path& path, const nb::bytes& bytes, const std::string& device,
           int id, int threads, const std::string& precision, bool optimizes, const Names& skip,
           const std::map<std::string, Ints>& sizes, size_t limit) {
          const Config config{.model_path = path,
                              .model_buffer = bytes_in(bytes),
                              .device = device,
                              .device_id = id,
                              .threads = threads,
                              .memory_limit_bytes = limit,
                              .precision = precision,
                              .optimize = optimizes,
                              .skipped_passes = skip,
                              .input_sizes = {sizes.begin(), sizes.end()}};
          const nb::gil_scoped_release released;
          return create_predictor(config);
        });
}

}  // namespace
}  // namespace solder::python

NB_MODULE(_core, m) {  // NOLINT: the macro's names are Python's.
  const nanobind::exception<solder::Error> error(m, "Error");
  m.def("version", [] { return to_string(solder::version()); });
  solder::python::bind_graphs(m);
  solder::python::bind_predictor(m);
  solder::python::bind_trainer(m);
}
