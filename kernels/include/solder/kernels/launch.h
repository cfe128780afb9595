#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "solder/ir/dtype.h"

namespace solder {

/// One kernel launch, library call, copy or fill.
struct Launch {
  enum class Kind : uint8_t {
    product,
    attention,
    convolution,
    generated,
    collective,
    host,  ///< It runs on the CPU, between copies from and to the device.
    other,
  };

  const char* kernel = "";  ///< The device's name for it.
  int64_t bytes = 0;        ///< That it reads and writes. A gather counts the rows that it takes.
  Kind kind = Kind::other;
  double flops = 0;
  DType operands = DType::float32;            ///< Of those operations.
  int64_t blocks = 0, threads = 0;            ///< Of its whole grid. 0 for a library, and on a CPU.
  std::shared_ptr<const std::string> source;  ///< Of a generated kernel, without its prelude.
  int64_t processes = 0;  ///< That take part in a collective, whose `bytes` are its whole tensor's.
  int64_t sent_bytes = 0;  ///< What each of those sends.
};

const char* to_string(Launch::Kind kind);

}  // namespace solder
