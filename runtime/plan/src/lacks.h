// Saying at once all that keeps a model from running.
#pragma once

#include "solder/ir/graph.h"

namespace solder {

/// Thrown at a node whose op Solder has no means to run.
class Unsupported : public Error {
 public:
  using Error::Error;
};

/// Throws `first` again, with a list of all such ops in the graphs and their bodies if there are
/// more.
[[noreturn]] void refuse_with_all_lacks(const Unsupported& first,
                                        const std::vector<const Graph*>& graphs);

}  // namespace solder
