#include "random_streams.h"

#include <bit>

namespace solder::proto {
namespace {

constexpr const char* kGivenSeed = "given_seed";

int64_t stream_id_of(std::string_view text) {
  uint64_t hash = 0;
  for (const char letter : text) {
    hash = (hash + static_cast<uint8_t>(letter) + 1) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 29;
  }
  return static_cast<int64_t>(hash >> 33);
}

}  // namespace

bool is_random_op(std::string_view op) {
  return op.starts_with("RandomNormal") || op.starts_with("RandomUniform") || op == "Bernoulli" ||
         op == "Multinomial";
}

void RandomStreams::assign(NodeSpec& spec, const std::vector<std::string>& outputs) {
  if (!is_random_op(spec.op)) return;
  if (spec.attributes.has("seed")) {
    const float seed = spec.attributes.real("seed");
    spec.attributes.set(kGivenSeed, seed);
    spec.attributes.set("seed", stream_id_of(std::to_string(std::bit_cast<uint32_t>(seed))));
    return;
  }
  if (spec.name.empty() && !outputs.empty()) spec.name = outputs[0];
  int64_t id = stream_id_of(spec.name);
  while (!taken_.insert(id).second)
    id = stream_id_of(spec.name + "#" + std::to_string(taken_.size() + id));
  spec.attributes.set("seed", id);
}

void forget_stream(NodeSpec& spec) {
  if (!is_random_op(spec.op)) return;
  spec.attributes.erase("seed");
  if (!spec.attributes.has(kGivenSeed)) return;
  spec.attributes.set("seed", spec.attributes.real(kGivenSeed));
  spec.attributes.erase(kGivenSeed);
}

}  // namespace solder::proto
