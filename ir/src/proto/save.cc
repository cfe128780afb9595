// Saving a model, so that at each moment its path holds the old model or the new, whole.
#include <algorithm>

#include "proto/proto.h"
#include "solder/ir/io.h"

namespace solder {
namespace fs = std::filesystem;
namespace {

bool is_taken(const fs::path& path) {
  std::error_code missing;
  return fs::exists(fs::symlink_status(path, missing));
}

bool is_data_of(const Graph& graph, const fs::path& file) {
  const std::vector<std::string>& files = graph.header().files;
  return files.size() > 1 && std::any_of(files.begin() + 1, files.end(), [&](const auto& data) {
           return is_same_file(data, file);
         });
}

/// Whether saving at `path` takes the place of the file that `graph` came from, not of a link to
/// it.
bool replaces_source(const Graph& graph, const fs::path& path) {
  const fs::path source = graph.header().files.at(0);
  return source.filename() == path.filename() &&
         is_same_file(source.parent_path(), fs::absolute(path).parent_path());
}

/// The first of OUT.data, OUT.1.data and so on for which `suits` holds.
template <class Suits>
fs::path data_path_for(const fs::path& path, Suits suits) {
  for (int count = 0;; ++count) {
    fs::path name = path.string() + (count == 0 ? ".data" : str(".{}.data", count));
    if (suits(name)) return name;
  }
}

/// Whether `data` will be of no use once the model at `path` is replaced by `graph`.
bool goes_with_old_model(const fs::path& data, const fs::path& path, const Graph& graph) {
  if (is_data_of(graph, data)) return replaces_source(graph, path);
  try {
    onnx::ModelProto old = proto::read_model(path);
    return std::ranges::any_of(proto::data_locations(old), [&](const std::string* location) {
      return fs::path(*location).lexically_normal() == data.filename();
    });
  } catch (const Error&) {
    return false;
  }
}

void write_model(const onnx::ModelProto& model, const proto::Detached& weights, PendingFile& file) {
  if (model.ByteSizeLong() > proto::kLargestProto)
    fail("even without its weights the model exceeds 2 GB");
  proto::write_embedded(model, weights, [&](std::string_view part) { file.write(part); });
}

/// Two files cannot change at once. So the data goes under a free name, and the model points there
/// until the data has taken the old file's name as well.
void save_with_data(const Graph& graph, onnx::ModelProto model, const proto::Detached& weights,
                    const fs::path& path) {
  if (std::error_code none; fs::exists(path, none) && !fs::is_regular_file(path, none))
    fail("cannot write {}: a model with external data needs a regular file", path.string());
  const fs::path spare = data_path_for(path, [](const fs::path& name) { return !is_taken(name); });
  const fs::path home = data_path_for(path, [&](const fs::path& name) {
    return name == spare || goes_with_old_model(name, path, graph);
  });
  PendingFile first(path);
  PendingFile data(spare);
  proto::write_external_data(model, weights, spare.filename(),
                             [&](std::string_view part) { data.write(part); });
  write_model(model, {}, first);
  std::optional<PendingFile> second;
  if (home != spare) {
    for (std::string* location : proto::data_locations(model)) *location = home.filename();
    write_model(model, {}, second.emplace(path));
  }

  std::error_code ignored;
  data.commit();
  try {
    first.commit();
  } catch (const Error&) {
    fs::remove(spare, ignored);
    throw;
  }
  if (!second) return;
  if (!link_over(spare, home)) return static_cast<void>(fs::remove(home, ignored));
  second->commit();
  fs::remove(spare, ignored);
}

}  // namespace

void save_model(const Graph& graph, const fs::path& path) {
  if (is_data_of(graph, path))
    fail("cannot write {}: it holds the weights of {}", path.string(), graph.header().files[0]);
  if (has_extension(path, ".onnxtxt")) return write_file(path, print_model(graph));
  proto::Detached weights;
  onnx::ModelProto model = proto::export_model(graph, &weights);
  constexpr size_t kFraming = 16;
  size_t bytes = model.ByteSizeLong();
  for (const auto& [name, tensor] : weights) bytes += tensor.byte_size() + kFraming;
  if (!weights.empty() && (graph.header().external_data || bytes > proto::kLargestProto))
    return save_with_data(graph, std::move(model), weights, path);
  PendingFile file(path);
  write_model(model, weights, file);
  file.commit();
}

}  // namespace solder
