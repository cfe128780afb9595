#pragma once

#include <map>
#include <string>
#include <vector>

#include "solder/ir/model_file.h"

namespace solder {

/// What a file's bytes say with no part for Solder's loader, and their form for another runtime.
struct Examination {
  /// Binary, and with a seed on each random op. It is the file itself if that is so already.
  ModelFile runnable;
  /// Its data files, by location. Only the main graph's initializers are in them.
  std::map<std::string, std::filesystem::path> data;
  std::string complaint;  ///< Of ONNX's full checker. Empty if it passes.
  /// The names of the nodes that draw random numbers, other than dropouts. Each place is a seed.
  std::vector<std::string> random_nodes;
  bool draws_numbers = false;  ///< With those, or with such nodes in its functions.
  int64_t node_count = 0;      ///< With those of subgraphs and functions.
  bool has_loop = false;
  bool has_inner_dropout =
      false;  ///< One that may be live, in a subgraph or a function of its own.
};

/// Random nodes draw the numbers of their counterparts in `original`, if that is given.
Examination examine(const ModelFile& file, const Examination* original = nullptr);

}  // namespace solder
