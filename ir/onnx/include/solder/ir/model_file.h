#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "solder/ir/graph.h"

namespace solder {

class PendingFile;

/// A model as the bytes that another program would read, whether or not they have a name.
class ModelFile {
 public:
  /// A pipe is read at once, so that it can be read again.
  explicit ModelFile(const std::filesystem::path& path);
  static ModelFile from_bytes(std::string_view bytes);
  /// The graph as it would be saved, in memory.
  static ModelFile from_graph(const Graph& graph);
  /// The file that the graph was loaded from, unless either has changed since.
  static std::optional<ModelFile> source_of(const Graph& graph);

  Graph load(const Registry& registry = default_registry()) const;
  /// Where to read it, and the data file that it calls `location`.
  std::filesystem::path path() const;
  std::filesystem::path data_path(const std::filesystem::path& location) const;

 private:
  friend class PendingModel;
  ModelFile(std::shared_ptr<PendingFile> model,
            std::map<std::filesystem::path, std::shared_ptr<PendingFile>> data, Tensors written);

  std::filesystem::path name_;
  std::shared_ptr<PendingFile> model_;  // Null if it is read by its name.
  std::map<std::filesystem::path, std::shared_ptr<PendingFile>> data_;  // By location.
  Tensors written_;  // A weight that is read back with the same bytes shares their memory.
};

/// Whether their files would have the same bytes.
bool are_saved_alike(const Graph& a, const Graph& b);

/// `save_model` in two steps, between which the file can be checked.
class PendingModel {
 public:
  /// With an empty path, it stays in memory.
  PendingModel(const Graph& graph, const std::filesystem::path& path);
  PendingModel(const PendingModel&) = delete;
  PendingModel& operator=(const PendingModel&) = delete;
  ~PendingModel();

  /// Of use until `commit`.
  ModelFile file();
  void commit();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace solder
