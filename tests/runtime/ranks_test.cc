// One rank of a job that needs no MPI. The GPU bundle starts a process for each GPU, and gives it
// SOLDER_TEST_RANK, SOLDER_TEST_RANKS and an empty file SOLDER_TEST_MEETING. Otherwise it is alone.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "solder/ir/file.h"
#include "solder/passes/training.h"
#include "support/devices.h"

namespace solder::test {
namespace {

int number_in(const char* variable, int absent) {
  const char* text = std::getenv(variable);
  return text ? std::stoi(text) : absent;
}

class MappedWorld final : public Collective {
 public:
  MappedWorld() {
    const char* path = std::getenv("SOLDER_TEST_MEETING");
    const Descriptor file(path ? open(path, O_RDWR) : memfd_create("meeting", 0));
    if (!file || ftruncate(file.get(), sizeof(Shared)) != 0) fail("there is no meeting place");
    shared_ = static_cast<Shared*>(
        mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0));
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  bool any(bool answer) override { return answer; }
  void sum(std::span<float> numbers) override {
    std::ranges::copy(numbers, shared_->numbers[rank_]);
    meet();
    for (size_t i = 0; i < numbers.size(); ++i) {
      numbers[i] = 0;
      for (int other = 0; other < size_; ++other) numbers[i] += shared_->numbers[other][i];
    }
    meet();
  }

 private:
  struct Shared {
    std::atomic<int64_t> arrivals;
    float numbers[64][1 << 16];
  };

  void meet() {
    ++shared_->arrivals;
    awaited_ += size_;
    wait_until([&] { return shared_->arrivals >= awaited_; });
  }

  int rank_ = number_in("SOLDER_TEST_RANK", 0), size_ = number_in("SOLDER_TEST_RANKS", 1);
  Shared* shared_;
  int64_t awaited_ = 0;
};

Graph two_layers() {
  Graph graph = parse({"float[N,5] x, float[5,7] u, float[7,3] v",
                       "p = MatMul(x, u) h = Tanh(p) o = MatMul(h, v) s = Mul(o, o) "
                       "y = ReduceMean<keepdims = 0>(s)"});
  for (const auto& [name, tensor] : generate_inputs(graph)) {
    if (name == "x") continue;
    graph.store(graph.find(name), tensor);
    graph.make_constant(graph.find(name));
  }
  differentiate(graph, {"y"});
  add_optimizer(graph, {.kind = Optimizer::Kind::adamw, .learning_rate = 0.05, .clip_norm = 0.1});
  return graph;
}

class Ranks : public OnDevice {};

TEST_P(Ranks, TakeTheStepsOfOneProcess) {
  static const auto kWorld = std::make_shared<MappedWorld>();
  const Rank rank{kWorld->rank(), kWorld->size()};
  if (GetParam() == "cuda") device = make_device("cuda", {.local_rank = kWorld->rank()});
  for (const bool shards : {false, true}) {
    Graph graph = two_layers();
    Executor alone(graph, make_device("reference"), {.carry_state = true});
    PassManager({data_parallel("y", 64)}).apply(graph);
    if (shards) shard_optimizer(graph, rank);
    Executor together(graph, device, {.carry_state = true, .collective = kWorld});
    for (int step = 0; step < 6; ++step) {
      // Only the last rank's rows change, and yet all must capture their graphs anew.
      const int64_t rows = 2 * rank.of + step / 3;
      const Tensor all = generate_inputs(graph, {{"x", {rows, 5}}}, step).at("x");
      const int64_t own = rank.number + 1 == rank.of ? rows - 2 * rank.number : 2;
      const size_t row_bytes = all.byte_size() / rows;
      const Tensor part(
          DType::float32, {own, 5},
          std::string(all.bytes().substr(2 * rank.number * row_bytes, own * row_bytes)));
      const double expected = alone.run({{"x", all}}).at("y").at(0);
      EXPECT_NEAR(together.run({{"x", part}}).at("y").at(0), expected, 2e-5 * expected);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Device, Ranks, testing::Values("cpu", "emulated_shuffled", "cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace solder::test
