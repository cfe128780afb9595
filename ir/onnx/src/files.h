#pragma once

#include "proto.h"

// The steps of loading and saving a model.

namespace solder::proto {

// io.cc

/// As text or binary, whichever it is.
onnx::ModelProto parse_bytes(std::string_view bytes);
/// Throws unless it is a file that the model at that path may read.
std::filesystem::path find_data_file(const std::filesystem::path& model,
                                     const std::filesystem::path& location);
Graph import_with_data(onnx::ModelProto model, const Registry& registry, const DataOpener& open,
                       Detached weights = {});

// embedded_data.cc

/// A model whose large initializers have their elements where they lie in its bytes.
struct Skimmed {
  onnx::ModelProto model;
  std::map<int, std::string_view> weights;  ///< By the initializer's index.
};
Skimmed skim(std::string_view bytes);
/// Serializes the model with the weights in their places.
void write_embedded(onnx::ModelProto model, const Detached& weights, const Sink& write);

}  // namespace solder::proto
