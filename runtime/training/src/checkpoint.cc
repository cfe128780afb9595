#include "checkpoint.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ranges>
#include <set>

#include "solder/ir/file.h"
#include "solder/ir/op_attributes.h"

namespace solder {
namespace {

constexpr int64_t kCheckpointVersion = 2;
constexpr std::string_view kStatePrefix = "state/";
constexpr std::string_view kSettingPrefix = "settings/";

uint64_t hash_bytes(std::string_view bytes) {
  uint64_t hash = bytes.size();
  for (size_t at = 0; at < bytes.size(); at += sizeof hash) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[at], std::min(sizeof word, bytes.size() - at));
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 29;
  }
  return hash;
}

Tensor array_of(int64_t number) {
  return {DType::int64, {}, std::string(Tensor::ints({number}).bytes())};
}
Tensor array_of(bool flag) { return Tensor::scalar(DType::boolean, flag); }
Tensor array_of(double number) { return Tensor::scalar(DType::float64, number); }
Tensor array_of(const std::string& text) { return {DType::uint8, {std::ssize(text)}, text}; }
Tensor array_of(const Settings::Texts& texts) { return array_of(join(texts, {"\0", 1})); }

template <class T>
void read_setting(const Tensor& array, std::optional<T>& setting) {
  if constexpr (std::is_same_v<T, std::string>) {
    setting = array.bytes();
  } else {
    if (array.size() != 1) fail("one of its settings is no single number");
    setting =
        std::is_same_v<T, double> ? static_cast<T>(array.at(0)) : static_cast<T>(array.int_at(0));
  }
}

void read_setting(const Tensor& array, Settings::Texts& setting) {
  for (const auto text : std::views::split(array.bytes(), '\0'))
    setting.emplace_back(text.begin(), text.end());
}

/// Version 1 took each export at its word, and its state shows what was trained.
Settings settings_of_version_1(const Checkpoint& saved, const Graph& model) {
  Settings settings{.seed = static_cast<int64_t>(saved.seed)};
  if (saved.rows > 1) settings.shuffle = saved.shuffles;
  if (is_training_graph(model)) return settings;
  settings.as_exported = true;
  if (saved.state.contains("adamw.step")) settings.optimizer = "adamw";
  const auto is_statistic = [](const Use& use) {
    return use.node && use.node->is("BatchNormalization") && use.index >= 3 &&
           use.node->attributes().as<attr::BatchNorm>().training_mode;
  };
  for (const Value* weight : model.sources()) {
    if (weight->stored() && saved.state.contains(weight->name()) &&
        std::ranges::none_of(weight->uses(), is_statistic))
      settings.params.push_back(weight->name());
  }
  return settings;
}

bool is_all_finite(const Tensor& block, int64_t count) {
  if (block.dtype() == DType::float32) {
    const std::span numbers(static_cast<const float*>(block.data()), count);
    return std::ranges::all_of(numbers, [](float x) { return std::isfinite(x); });
  }
  return std::ranges::all_of(std::views::iota(int64_t{0}, count),
                             [&](int64_t i) { return std::isfinite(block.at(i)); });
}

void require_finite_by(const ElementReader& read, const Tensors& state, int64_t step) {
  constexpr int64_t kBlock = 1 << 18;
  for (const auto& [name, tensor] : state) {
    if (!is_float(tensor.dtype())) continue;
    Tensor block(tensor.dtype(), {std::min(kBlock, tensor.size())});
    const size_t width = byte_size(tensor.dtype(), {});
    for (int64_t first = 0; first < tensor.size(); first += kBlock) {
      const int64_t count = std::min(kBlock, tensor.size() - first);
      read(name, block.mutable_data(), first * width, count * width);
      if (!is_all_finite(block, count)) fail("'{}' is not finite after step {}", name, step);
    }
  }
}

}  // namespace

bool LossLevels::accept(double loss) {
  constexpr double kMemory = 0.9;
  if (!std::exchange(is_set, true)) first = smoothed = lowest = loss;
  const bool is_level = loss <= lowest + std::max(std::abs(lowest) / 2, (first - lowest) / 10);
  smoothed = kMemory * smoothed + (1 - kMemory) * loss;
  lowest = std::min(lowest, smoothed);
  return is_level;
}

Checkpoint Checkpoint::load(const std::filesystem::path& path, const Graph& model) {
  const MappedFile file = MappedFile::open(path);
  try {
    const Tensors arrays = read_npz(file, [](const std::string& name, Tensor& array) {
      if (name.starts_with(kStatePrefix)) array = without_elements(array.dtype(), array.sizes());
    });
    const auto number = [&](const char* name) {
      const auto found = arrays.find(name);
      if (found == arrays.end() || found->second.dtype() != DType::int64 ||
          found->second.size() != 1)
        fail("it is not a Solder checkpoint: it has no number '{}'", name);
      return found->second.int_at(0);
    };
    const auto count = [&](const char* name) {
      if (number(name) < 0 || number(name) > INT64_MAX / 2) fail("its '{}' is out of range", name);
      return number(name);
    };
    const int64_t version = number("solder_checkpoint");
    if (version < 1 || version > kCheckpointVersion)
      fail("it is a checkpoint of version {}, and this Solder knows up to {}", version,
           kCheckpointVersion);
    Checkpoint saved{.version = version,
                     .model = static_cast<uint64_t>(number("model")),
                     .seed = static_cast<uint64_t>(number("seed")),
                     .rows = count("rows"),
                     .shuffles = number("shuffles") != 0,
                     .progress = {count("steps"), count("batches"), count("epoch"), count("row")},
                     .file = file};
    if (saved.progress.row >= saved.rows) fail("its 'row' is out of range");
    for (const auto& [name, tensor] : arrays) {
      if (name.starts_with(kStatePrefix)) saved.state[name.substr(kStatePrefix.size())] = tensor;
      if (name == "loss_levels" && tensor.size() == 3)
        saved.levels = {true, tensor.at(0), tensor.at(1), tensor.at(2)};
    }
    Settings::for_each([&](const char* name, auto member) {
      const auto found = arrays.find(str("{}{}", kSettingPrefix, name));
      if (found != arrays.end()) read_setting(found->second, saved.settings.*member);
    });
    if (version == 1) saved.settings = settings_of_version_1(saved, model);
    return saved;
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

void Checkpoint::for_each_state(
    const std::function<void(const std::string&, const Tensor&)>& visit) const {
  read_npz(file, [&](const std::string& name, Tensor& array) {
    if (name.starts_with(kStatePrefix)) visit(name.substr(kStatePrefix.size()), array);
    array = {};
  });
}

void Checkpoint::save(const std::filesystem::path& path,
                      const std::vector<std::string>& sources) const {
  require_finite();
  Tensors arrays;
  for (const auto& [name, number] :
       {std::pair<const char*, int64_t>("solder_checkpoint", kCheckpointVersion),
        {"model", model},
        {"seed", seed},
        {"rows", rows},
        {"shuffles", shuffles},
        {"steps", progress.steps},
        {"batches", progress.batches},
        {"epoch", progress.epoch},
        {"row", progress.row}})
    arrays[name] = array_of(number);
  if (levels.is_set) {
    arrays["loss_levels"] =
        Tensor::of(DType::float64, {3}, {levels.first, levels.smoothed, levels.lowest});
  }
  Settings::for_each([&]<class T>(const char* name, T Settings::* member) {
    const T& setting = settings.*member;
    if (setting == T()) return;
    if constexpr (std::is_same_v<T, Settings::Texts>) {
      arrays[str("{}{}", kSettingPrefix, name)] = array_of(setting);
    } else if (setting) {
      arrays[str("{}{}", kSettingPrefix, name)] = array_of(*setting);
    }
  });
  for (const auto& [name, tensor] : state) arrays[std::string(kStatePrefix) + name] = tensor;
  PendingFile pending(path, sources);
  write_npz(pending, arrays, [&](const std::string& name, void* host, size_t offset, size_t count) {
    if (!name.starts_with(kStatePrefix))
      return copy_out(host, arrays.at(name), offset, count, nullptr);
    read(name.substr(kStatePrefix.size()), host, offset, count);
  });
  pending.commit();
}

void Checkpoint::require_finite() const {
  require_finite_by(std::bind_front(&Checkpoint::read, this), state, progress.steps);
}

void Checkpoint::read(const std::string& name, void* host, size_t offset, size_t count) const {
  if (shards && shards->sizes_of(name)) return shards->read(name, host, offset, count);
  copy_out(host, state.at(name), offset, count, device);
}

Tensor without_elements(DType dtype, const Ints& sizes) {
  return {dtype, sizes, std::shared_ptr<char>(), byte_size(dtype, sizes)};
}

void copy_out(void* host, const Tensor& tensor, size_t offset, size_t count, Device* device) {
  const char* from = static_cast<const char*>(tensor.data()) + offset;
  if (count == 0) return;
  device ? device->download(host, from, count) : static_cast<void>(std::memcpy(host, from, count));
}

Tensor downloaded(const Tensor& tensor, Device* device) {
  Tensor copy(tensor.dtype(), tensor.sizes());
  copy_out(copy.mutable_data(), tensor, 0, tensor.byte_size(), device);
  return copy;
}

void require_finite(const Tensors& state, Device* device, int64_t step) {
  const auto read = [&](const std::string& name, void* host, size_t offset, size_t count) {
    copy_out(host, state.at(name), offset, count, device);
  };
  require_finite_by(read, state, step);
}

// A sum, so that no order matters.
uint64_t fingerprint(const Graph& model, const std::vector<std::string>& ignored) {
  const std::set<std::string> left_out(ignored.begin(), ignored.end());
  uint64_t sum = 0;
  for (const Node* node : model.nodes()) sum += hash_bytes(node->op());
  for (const Value* value : model.sources()) {
    const Tensor* weight = value->origin() == Origin::literal ? nullptr : value->stored();
    if (weight && !left_out.contains(value->name()))
      sum += hash_bytes(str("{} {}", value->name(), hash_bytes(weight->bytes())));
  }
  return sum;
}

}  // namespace solder
