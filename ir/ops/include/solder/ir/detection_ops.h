#pragma once

#include <cstdint>
#include <string>

namespace solder::attr {

struct RoiAlign {
  std::string mode = "avg";
  std::string coordinate_transformation_mode = "half_pixel";
  int64_t output_height = 1, output_width = 1;
  int64_t sampling_ratio = 0;  ///< With 0, a bin has a sample for each pixel.
  float spatial_scale = 1;
  void each(auto field) {
    field("mode", mode);
    field("coordinate_transformation_mode", coordinate_transformation_mode);
    field("output_height", output_height);
    field("output_width", output_width);
    field("sampling_ratio", sampling_ratio);
    field("spatial_scale", spatial_scale);
  }
};

/// Of NonMaxSuppression and SurvivingBoxes.
struct Suppression {
  bool center_point_box = false;
  void each(auto field) { field("center_point_box", center_point_box); }
};

}  // namespace solder::attr
