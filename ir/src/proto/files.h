#pragma once

#include "proto/proto.h"

// The steps of loading a model, which are in io.cc.

namespace solder::proto {

/// As text or binary, whichever it is.
onnx::ModelProto parse_bytes(std::string_view bytes);
/// Throws unless it is a file that the model at that path may read.
std::filesystem::path find_data_file(const std::filesystem::path& model,
                                     const std::filesystem::path& location);
Graph import_with_data(onnx::ModelProto model, const Registry& registry, const DataOpener& open);

}  // namespace solder::proto
