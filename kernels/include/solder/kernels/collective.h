#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>

namespace solder {

/// The processes that train one model together, as their hosts reach each other. All must make the
/// same calls, in the same order. The first four suffice: the others do with `sum` by default.
class Collective {
 public:
  virtual ~Collective() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// In place, and to the same bits everywhere.
  virtual void sum(std::span<float> numbers) = 0;
  /// Whether any process says true. Each stretch of joint work starts with this, which throws if
  /// one of them has ended.
  virtual bool any(bool answer) = 0;

  /// Among the processes on this machine.
  virtual int local_rank() const { return rank(); }
  /// `all` has a part for each process. `own` gets the sum of this one's.
  virtual void sum_parts(std::span<const float> all, std::span<float> own);
  /// `all` has a part for each process. This one has filled in its own, and gets the others.
  virtual void gather(std::span<std::byte> all);
  /// Gives the bytes of one process to another, or to all. Those of a third are not touched.
  virtual void tell(std::span<std::byte> bytes, int from, std::optional<int> to = std::nullopt);
  /// For joint work that goes on elsewhere, as on a GPU. Like each call above, it may throw after
  /// `timeout_seconds`, naming the processes that the others wait for.
  virtual void wait_until(const std::function<bool()>& is_done);

  double timeout_seconds = 600;
};

}  // namespace solder
