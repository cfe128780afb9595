// Training, for the Python package.
#include "bindings.h"
#include "solder/ir/file.h"
#include "solder/passes/rule.h"
#include "solder/runtime/training_job.h"

namespace solder::python {
namespace {

using Path = std::filesystem::path;

/// A job, with what it has had to tell since that was last fetched.
struct Job {
  struct Told {
    Names warnings;
    std::vector<double> losses;
    std::vector<std::tuple<int64_t, double, std::optional<double>>> evaluations;
  };
  std::shared_ptr<Told> told;
  TrainingJob job;
  int device_id = 0;

  /// Those on the host, and those on the job's GPU.
  std::pair<Tensors, Tensors> sorted(const Arrays& arrays) const {
    Tensors on_gpu;
    const bool has_gpu = job.settings().device == "cuda";
    Tensors on_host = views_of(arrays, has_gpu ? std::optional(device_id) : std::nullopt, &on_gpu);
    return {std::move(on_host), std::move(on_gpu)};
  }
};

/// They are shared.
nb::ndarray<nb::numpy, uint8_t> bytes_of(const Tensor& tensor) {
  auto* kept = new Tensor(tensor);
  const nb::capsule owner(kept, [](void* x) noexcept { delete static_cast<Tensor*>(x); });
  return {kept->mutable_data(), {kept->byte_size()}, owner};
}

Job create_job(const Graph& model, const Arrays& data, const nb::dict& given) {
  const auto get = [&]<class T>(const char* name, T& value) {
    if (given.contains(name) && !given[name].is_none() && !nb::try_cast(given[name], value))
      throw nb::type_error(str("{} has the wrong type", name).c_str());
  };
  const auto told = std::make_shared<Job::Told>();
  JobOptions options{
      .device = {.warn = [told](const std::string& text) { told->warnings.push_back(text); }},
      .collective = mpi_world(),
      .stepped = [told](int64_t, double loss) { told->losses.push_back(loss); },
      .evaluated =
          [told](int64_t step, const Evaluation& x) {
            told->evaluations.emplace_back(step, x.loss, x.accuracy);
          }};
  Path rules;
  get("checkpoint", options.checkpoint);
  get("resume", options.resume);
  get("output", options.output);
  get("weights", options.weights);
  get("replaceable_weights", options.replaceable_weights);
  get("rules", rules);
  get("threads", options.device.threads);
  get("device_id", options.device.id);
  if (!rules.empty()) options.own_passes = parse_rules(read_file(rules));
  Settings settings = settings_of(given);
  const nb::gil_scoped_release released;
  return {told, TrainingJob(model, views_of(data), std::move(settings), options),
          options.device.id};
}

}  // namespace

void bind_training(nb::module_& m) {
  nb::class_<Job>(m, "Job")
      .def(
          "step", [](Job& x) { return x.job.step(); }, Released())
      .def(
          "step_on",
          [](Job& x, const Arrays& batch) {
            const auto [on_host, on_gpu] = x.sorted(batch);
            return x.job.step(on_host, on_gpu);
          },
          Released())
      .def(
          "run",
          [](Job& x, const std::optional<Arrays>& held_out) {
            const Tensors tensors = views_of(held_out.value_or(Arrays()));
            return x.job.run(held_out ? &tensors : nullptr);
          },
          nb::arg().none(), Released())
      .def(
          "evaluate",
          [](Job& x, const Arrays& data) {
            const auto [on_host, on_gpu] = x.sorted(data);
            const auto [loss, accuracy] = x.job.trainer().evaluate(on_host, on_gpu);
            return std::pair(loss, accuracy);
          },
          Released())
      .def(
          "trained_model",
          [](Job& x, std::optional<bool> keeps_mode) {
            return x.job.trainer().trained_model(
                keeps_mode.value_or(x.job.settings().training_mode.value_or(false)));
          },
          nb::arg().none(), Released())
      .def("trained_weights",
           [](Job& x) {
             nb::dict weights;
             for (const auto& [name, tensor] : x.job.trainer().trained_weights())
               weights[name.c_str()] = bytes_of(tensor);
             return weights;
           })
      .def(
          "save_weights", [](Job& x, const Path& path) { x.job.save_weights(path); }, Released())
      .def(
          "save_checkpoint", [](Job& x, const Path& path) { x.job.save_checkpoint(path); },
          Released())
      .def(
          "resume", [](Job& x, const Path& path) { x.job.resume(path); }, Released())
      .def("last_checkpoint", [](const Job& x) { return x.job.last_checkpoint(); })
      .def("stream",
           [](Job& x) { return reinterpret_cast<uintptr_t>(x.job.trainer().device().stream()); })
      .def("weight_names", [](Job& x) { return x.job.trainer().weight_names(); })
      .def("batches_done", [](Job& x) { return x.job.trainer().batches_done(); })
      .def("steps_done", [](Job& x) { return x.job.trainer().steps_done(); })
      .def("steps_per_epoch", [](Job& x) { return x.job.trainer().steps_per_epoch(); })
      .def("next_rows", [](Job& x) { return x.job.trainer().next_rows(); })
      .def("parameters", [](Job& x) { return x.job.trainer().parameters(); })
      .def("notes", [](const Job& x) { return x.job.notes(); })
      .def("take_warnings", [](Job& x) { return std::exchange(x.told->warnings, {}); })
      .def("take_losses", [](Job& x) { return std::exchange(x.told->losses, {}); })
      .def("take_evaluations", [](Job& x) { return std::exchange(x.told->evaluations, {}); });
  m.def("create_job", create_job);
  m.def("grad", [](Graph& graph, const nb::dict& given) {
    const Settings settings = settings_of(given);
    const nb::gil_scoped_release released;
    make_training_graph(graph, settings);
  });
  m.def(
      "turn_off_dropout",
      [](Graph& graph) {
        restore_export(graph);
        turn_off_dropout(graph);
      },
      Released());
  m.def("rank", [] { return mpi_world() ? mpi_world()->rank() : 0; });
}

}  // namespace solder::python
