#include "bindings.h"

namespace solder::python {
namespace {

/// It keeps its memory alive. NumPy can take bfloat16 only as uint16.
template <class Framework>
auto view_of(const Handle& handle) {
  auto held = std::make_unique<ExternalData>(handle.in_place());
  constexpr bool kIsNumpy = std::is_same_v<Framework, nb::numpy>;
  if (kIsNumpy && held->dtype == DType::bfloat16) held->dtype = DType::uint16;
  const DLTensor tensor = to_dlpack(*held);
  const std::vector<size_t> shape(held->sizes.begin(), held->sizes.end());
  const nb::capsule owner(held.release(),
                          [](void* data) noexcept { delete static_cast<ExternalData*>(data); });
  return nb::ndarray<Framework, std::conditional_t<kIsNumpy, nb::ro, nb::any_contig>>(
      tensor.data, shape.size(), shape.data(), owner, nullptr,
      {tensor.dtype.code, tensor.dtype.bits, 1}, tensor.device.device_type, tensor.device.device_id,
      'C');
}

}  // namespace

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
          Released())
      .def("numpy_view", [](const Handle& handle) { return view_of<nb::numpy>(handle); })
      .def("dlpack_view", [](const Handle& handle) { return view_of<nb::array_api>(handle); });
  nb::class_<Predictor>(m, "Predictor")
      .def("input_names", &Predictor::input_names)
      .def("output_names", &Predictor::output_names)
      .def("input", &Predictor::input)
      .def("output", &Predictor::output)
      .def("stream", [](const Predictor& p) { return reinterpret_cast<uintptr_t>(p.stream()); })
      .def("carry", &Predictor::carry, Released())
      .def("run",
           [](Predictor& predictor,
              const std::map<std::string, std::pair<nb::ndarray<>, bool>>& arrays) {
             std::map<std::string, ExternalData> targets;
             for (const auto& [name, array] : arrays)
               targets[name] = external_of(Array(array.first), array.second);
             const nb::gil_scoped_release released;
             predictor.run_into(targets);
           })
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

}  // namespace solder::python
