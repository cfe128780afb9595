// Choosing an engine for each call of cuDNN.
#pragma once

#include "convolution/cudnn.h"
#include "gpu.h"

namespace solder::cuda {

/// Layers of one shape share their choice.
class Engines {
 public:
  Engines(const Gpu& gpu, std::function<void(const std::string&)> warn)
      : gpu_(gpu), warn_(std::move(warn)) {}

  /// What a plan sets aside for the call, without asking the library.
  size_t workspace_for(const ConvolutionCall& call) const;
  /// Null if none fits that and gives the right values. Not on paper.
  const Engine* choose(const ConvolutionCall& call);

 private:
  std::optional<Engine> find(const ConvolutionCall& call, const std::string& key);
  bool is_sound(const ConvolutionCall& call, const Engine& engine) const;

  const Gpu& gpu_;
  std::function<void(const std::string&)> warn_;
  EngineSource source_;
  std::map<std::string, std::optional<Engine>> chosen_;
};

}  // namespace solder::cuda
