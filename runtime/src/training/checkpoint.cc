#include "training/checkpoint.h"

#include <cstring>

#include "numpy.h"
#include "solder/ir/file.h"

namespace solder {
namespace {

constexpr int64_t kCheckpointVersion = 1;
constexpr std::string_view kStatePrefix = "state/";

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

}  // namespace

Checkpoint Checkpoint::load(const std::filesystem::path& path) {
  const std::string bytes = read_file(path);
  try {
    const Tensors arrays = parse_npz(bytes);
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
    if (const int64_t version = number("solder_checkpoint"); version != kCheckpointVersion)
      fail("it is a checkpoint of version {}, and this Solder knows {}", version,
           kCheckpointVersion);
    Checkpoint checkpoint{static_cast<uint64_t>(number("model")),
                          static_cast<uint64_t>(number("seed")),
                          count("rows"),
                          number("shuffles") != 0,
                          {count("steps"), count("batches"), count("epoch"), count("row")}};
    if (checkpoint.progress.row >= checkpoint.rows) fail("its 'row' is out of range");
    for (const auto& [name, tensor] : arrays) {
      if (name.starts_with(kStatePrefix))
        checkpoint.state[name.substr(kStatePrefix.size())] = tensor;
    }
    return checkpoint;
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

void Checkpoint::save(const std::filesystem::path& path) const {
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
    arrays[name] = {DType::int64, {}, std::string(Tensor::ints({number}).bytes())};
  for (const auto& [name, tensor] : state) arrays[std::string(kStatePrefix) + name] = tensor;
  write_file(path, serialize_npz(arrays));
}

// A sum, so that no order matters.
uint64_t fingerprint(const Graph& model) {
  uint64_t sum = 0;
  for (const Node* node : model.nodes()) sum += hash_bytes(node->op());
  for (const Value* value : model.sources()) {
    const Tensor* weight = value->origin() == Origin::literal ? nullptr : value->stored();
    if (weight) sum += hash_bytes(str("{} {}", value->name(), hash_bytes(weight->bytes())));
  }
  return sum;
}

}  // namespace solder
