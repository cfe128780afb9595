// Saving never costs a file, wherever it is cut short.
#include <dlfcn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <barrier>
#include <csignal>
#include <set>
#include <thread>

#include "solder/ir/file.h"
#include "solder/ir/io.h"
#include "support/support.h"

namespace {
int renames_left = -1;
bool rename_fails = false;
}  // namespace

/// Every change of what a name means is a rename, so these are the moments that matter.
extern "C" int rename(const char* from, const char* to) noexcept {  // NOLINT: libc's names.
  if (std::exchange(renames_left, std::max(renames_left - 1, -1)) == 0) {
    if (!rename_fails) raise(SIGKILL);
    errno = ENOSPC;
    return -1;
  }
  return reinterpret_cast<decltype(&rename)>(dlsym(RTLD_NEXT, "rename"))(from, to);
}

namespace solder::test {
namespace {

namespace fs = std::filesystem;

/// Its weights are all `number`, and it has that many of them, so two never share a layout.
Graph model_of(int number) {
  Graph graph;
  graph.header().external_data = true;
  for (int i = 0; i < number; ++i) {
    const Tensor weight = Tensor::of(DType::float32, {2048}, std::vector<double>(2048, number));
    graph.add_output(str("w{}", i), graph.add_initializer(str("w{}", i), weight));
  }
  return graph;
}

int number_in(const fs::path& path) {
  const Graph graph = load_model(path);
  const auto number = static_cast<int>(graph.outputs().size());
  for (const Graph::Output& output : graph.outputs())
    EXPECT_EQ(output.value->constant()->at(2047), number);
  return number;
}

std::string files_beside(const fs::path& path) {
  std::set<std::string> names;
  for (const fs::path& file : fs::directory_iterator(path.parent_path()))
    names.insert(file.filename());
  return join({names.begin(), names.end()}, " ");
}

/// Returns the status of a process that does `action`.
int in_another_process(const std::function<void()>& action) {
  const pid_t child = fork();
  if (child == 0) _exit(fails_with("cannot write", action) ? 2 : 0);
  int status = 0;
  waitpid(child, &status, 0);
  return status;
}

TEST(Save, AKillOrAFailureAtAnyMomentLeavesOneWholeModel) {
  for (const bool fails : {false, true}) {
    std::set<int> outcomes;
    for (int moment = 0; moment < 5; ++moment) {
      const Scratch folder;
      const fs::path path = folder / "m.onnx";
      save_model(model_of(2), path);
      const int status = in_another_process([&] {
        renames_left = moment;
        rename_fails = fails;
        save_model(model_of(3), path);
      });
      outcomes.insert(number_in(path));
      if (moment == 4) {
        EXPECT_EQ(status, 0);
        EXPECT_EQ(files_beside(path), "m.onnx m.onnx.data");
      }
    }
    EXPECT_EQ(outcomes, (std::set{2, 3}));
  }
}

TEST(Save, AFullDiskLeavesEverythingAsItWas) {
  const Scratch folder;
  const fs::path path = folder / "m.onnx";
  save_model(model_of(2), path);
  for (const bool is_external : {true, false}) {
    const int status = in_another_process([&] {
      const rlimit room{10000, 10000};
      std::signal(SIGXFSZ, SIG_IGN);
      setrlimit(RLIMIT_FSIZE, &room);
      Graph graph = model_of(3);
      graph.header().external_data = is_external;
      save_model(graph, path);
    });
    EXPECT_EQ(WEXITSTATUS(status), 2);
    EXPECT_EQ(number_in(path), 2);
    EXPECT_EQ(files_beside(path), "m.onnx m.onnx.data");
  }
}

TEST(Save, InPlaceOverItsOwnMappedData) {
  const Scratch folder;
  const fs::path path = folder / "m.onnx";
  save_model(model_of(2), path);
  const Graph graph = load_model(path);
  save_model(graph, path);
  save_model(graph, path);
  EXPECT_EQ(number_in(path), 2);
  EXPECT_EQ(files_beside(path), "m.onnx m.onnx.data");
}

TEST(Save, SparesDataThatAnotherModelNeeds) {
  const Scratch folder;
  const fs::path path = folder / "m.onnx";
  save_model(model_of(2), path);
  fs::rename(path, folder / "renamed.onnx");
  save_model(model_of(3), path);
  save_model(model_of(4), path);
  EXPECT_EQ(number_in(folder / "renamed.onnx"), 2);
  EXPECT_EQ(number_in(path), 4);
  EXPECT_EQ(files_beside(path), "m.onnx m.onnx.1.data m.onnx.data renamed.onnx");

  fs::copy_file(path, folder / "copy.onnx");
  Graph graph = load_model(folder / "copy.onnx");
  EXPECT_TRUE(
      fails_with("it holds the weights of", [&] { save_model(graph, folder / "m.onnx.1.data"); }));
  graph.store(graph.find("w0"), Tensor(DType::float32, {2048}));
  save_model(graph, path);
  EXPECT_EQ(number_in(folder / "copy.onnx"), 4);
}

TEST(Save, TwoWritersAndAReaderNeverMixOneModelWithAnothersData) {
  const Scratch folder;
  const fs::path path = folder / "m.onnx";
  for (int round = 0; round < 20; ++round) {
    if (round % 2 == 0) {
      for (const char* name : {"m.onnx", "m.onnx.data"}) fs::remove(folder / name);
    }
    std::barrier start(2);
    const auto write = [&](int number) {
      start.arrive_and_wait();
      save_model(model_of(number), path);
      number_in(path);
    };
    std::thread other(write, 2);
    write(3);
    other.join();
    number_in(path);
    EXPECT_EQ(files_beside(path), "m.onnx m.onnx.data");
  }
}

TEST(Save, KeepsPermissionsAndOpensNoPrivateWeights) {
  const Scratch folder;
  const auto mode_of = [&](const char* name) {
    return static_cast<int>(fs::status(folder / name).permissions());
  };
  save_model(model_of(2), folder / "m.onnx");
  fs::permissions(folder / "m.onnx", fs::perms{0666});
  fs::permissions(folder / "m.onnx.data", fs::perms{0600});
  const Graph graph = load_model(folder / "m.onnx");
  save_model(graph, folder / "m.onnx");
  EXPECT_EQ(mode_of("m.onnx"), 0666);
  EXPECT_EQ(mode_of("m.onnx.data"), 0600);
  save_model(graph, folder / "new.onnx");
  EXPECT_EQ(mode_of("new.onnx.data"), 0600);

  write_file(folder / "private.onnx", "");
  fs::permissions(folder / "private.onnx", fs::perms{0600});
  save_model(model_of(3), folder / "private.onnx");
  EXPECT_EQ(mode_of("private.onnx"), 0600);
  EXPECT_EQ(mode_of("private.onnx.data"), 0600);
}

TEST(Save, RefusesTheNameOfAnotherFormat) {
  const Scratch folder;
  for (const char* name : {"m.safetensors", "m.PT", "m.json"})
    EXPECT_TRUE(fails_with("a model is ONNX", [&] { save_model(model_of(1), folder / name); }));
  EXPECT_EQ(files_beside(folder / "m"), "");
}

}  // namespace
}  // namespace solder::test
