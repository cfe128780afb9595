// Saving a model, so that at each moment its path holds the old model or the new, whole.
#include <algorithm>
#include <future>

#include "files.h"
#include "solder/ir/io.h"
#include "solder/ir/model_file.h"

namespace solder {
namespace fs = std::filesystem;
namespace {

bool is_taken(const fs::path& path) {
  std::error_code missing;
  return fs::exists(fs::symlink_status(path, missing));
}

/// The model that a graph was loaded from, and then its data files.
using Sources = std::vector<std::string>;

bool is_data_of(const Sources& files, const fs::path& file) {
  return files.size() > 1 && std::any_of(files.begin() + 1, files.end(), [&](const auto& data) {
           return is_same_file(data, file);
         });
}

/// Whether saving at `path` takes the place of the source itself, not of a link to it.
bool replaces_source(const Sources& sources, const fs::path& path) {
  const fs::path source = sources.at(0);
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

/// Whether `data` will be of no use once the model at `path` is replaced.
bool goes_with_old_model(const fs::path& data, const fs::path& path, const Sources& sources) {
  if (is_data_of(sources, data)) return replaces_source(sources, path);
  try {
    onnx::ModelProto old = proto::read_model(path);
    return std::ranges::any_of(proto::data_locations(old), [&](const std::string* location) {
      return fs::path(*location).lexically_normal() == data.filename();
    });
  } catch (const Error&) {
    return false;
  }
}

void write_model(onnx::ModelProto model, const proto::Detached& weights, PendingFile& file) {
  if (model.ByteSizeLong() > proto::kLargestProto)
    fail("even without its weights the model exceeds 2 GB");
  proto::write_embedded(std::move(model), weights,
                        [&](std::string_view part) { file.write(part); });
}

fs::path home_of_data(const fs::path& path, const Sources& sources) {
  return data_path_for(path, [&](const fs::path& name) {
    return !is_taken(name) || goes_with_old_model(name, path, sources);
  });
}

}  // namespace

struct PendingModel::Parts {
  fs::path path;  // Empty for a model that stays in memory.
  Sources sources;
  std::shared_ptr<PendingFile> model, data;
  proto::Detached weights;
  onnx::ModelProto layout;  // The model, if its weights are in `data`.
  std::future<void> flushed;

  std::shared_ptr<PendingFile> start(const fs::path& name) const {
    return path.empty() ? std::make_shared<PendingFile>()
                        : std::make_shared<PendingFile>(name, sources);
  }

  void write(const Graph& graph) {
    model = start(path);
    if (has_extension(path, ".onnxtxt")) return model->write(print_model(graph));
    onnx::ModelProto exported = proto::export_model(graph, &weights);
    constexpr size_t kFraming = 16;
    size_t bytes = exported.ByteSizeLong();
    for (const auto& [name, tensor] : weights) bytes += tensor.byte_size() + kFraming;
    const bool is_wanted = graph.header().external_data && !path.empty();
    if (weights.empty() || (!is_wanted && bytes <= proto::kLargestProto))
      return write_model(std::move(exported), weights, *model);

    if (std::error_code none; fs::exists(path, none) && !fs::is_regular_file(path, none))
      fail("cannot write {}: a model with external data needs a regular file", path.string());
    const fs::path home = path.empty() ? "data" : home_of_data(path, sources);
    Sources guides = sources;
    guides.push_back(path);
    data = path.empty() ? start(home) : std::make_shared<PendingFile>(home, guides);
    layout = std::move(exported);
    proto::write_external_data(layout, weights, home.filename(),
                               [&](std::string_view part) { data->write(part); });
    write_model(layout, {}, *model);
  }

  std::shared_ptr<PendingFile> model_that_reads(const fs::path& data_path) {
    for (std::string* location : proto::data_locations(layout)) *location = data_path.filename();
    std::shared_ptr<PendingFile> file = start(path);
    write_model(layout, {}, *file);
    return file;
  }

  /// Two files cannot change at once. So the data goes under a free name, and the model points
  /// there until the data has taken the old file's name as well.
  void commit_with_data() {
    const WriterLock lock(path);
    const fs::path spare = data_path_for(path, std::not_fn(is_taken));
    const fs::path home = home_of_data(path, sources);
    const auto first = model_that_reads(spare);
    const auto second = home == spare ? nullptr : model_that_reads(home);
    std::error_code ignored;
    data->commit_as(spare);
    try {
      first->commit();
    } catch (const Error&) {
      fs::remove(spare, ignored);
      throw;
    }
    if (!second) return;
    if (!link_over(spare, home)) return static_cast<void>(fs::remove(home, ignored));
    second->commit();
    fs::remove(spare, ignored);
  }
};

PendingModel::PendingModel(const Graph& graph, const fs::path& path)
    : parts_(std::make_unique<Parts>(path, graph.header().files)) {
  refuse_misleading_model_name(path);
  if (is_data_of(parts_->sources, path))
    fail("cannot write {}: it holds the weights of {}", path.string(), parts_->sources[0]);
  parts_->write(graph);
}

PendingModel::~PendingModel() = default;

ModelFile PendingModel::file() {
  // Whoever asks will take a while to check it.
  if (!parts_->path.empty() && !parts_->flushed.valid())
    parts_->flushed = std::async(std::launch::async, &PendingFile::flush,
                                 parts_->data ? parts_->data : parts_->model);
  std::map<fs::path, std::shared_ptr<PendingFile>> data;
  if (parts_->data) data[*proto::data_locations(parts_->layout).at(0)] = parts_->data;
  return {parts_->model, std::move(data), parts_->weights};
}

void PendingModel::commit() {
  if (parts_->flushed.valid()) parts_->flushed.get();
  parts_->data ? parts_->commit_with_data() : parts_->model->commit();
}

void save_model(const Graph& graph, const fs::path& path) {
  if (path.empty()) fail("cannot write a model with no name");
  PendingModel(graph, path).commit();
}

}  // namespace solder
