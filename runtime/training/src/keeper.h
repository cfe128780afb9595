#pragma once

#include <sys/types.h>

#include "checkpoint.h"

namespace solder {

/// A run's checkpoint file, and beside it the last one that was sound: whose weights gave a loss
/// that had not risen.
class Keeper {
 public:
  /// A new file is no more open than `sources` are.
  Keeper(std::filesystem::path path, std::vector<std::string> sources)
      : path_(std::move(path)), sources_(std::move(sources)) {}

  const std::filesystem::path& path() const { return path_; }
  /// The step that the file holds, if this run wrote it or resumed from it.
  std::optional<int64_t> step() const { return step_; }
  /// Such as "c.npz holds step 9".
  std::string holdings() const;

  void note_resumed(int64_t step);
  /// Tells whether the weights after `step` were sound.
  void judge(int64_t step, bool is_sound);

  void save(const Checkpoint& checkpoint);
  /// Leaves that to a process of its own, which outlives the killing of this one's group. It has
  /// the memory as it is now, so the state must be in the host's.
  void save_apart(const Checkpoint& checkpoint);
  /// Until that process is done. The file is the old one if it has failed.
  void wait();

 private:
  std::filesystem::path sound_path() const;
  void keep_if_sound();

  std::filesystem::path path_;
  std::vector<std::string> sources_;
  std::optional<int64_t> step_, sound_step_;
  bool is_sound_ = false;
  pid_t writer_ = 0;
  int64_t writers_step_ = 0;
};

}  // namespace solder
