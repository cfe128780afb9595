#include "keeper.h"

#include <sys/wait.h>
#include <unistd.h>

#include "solder/ir/file.h"

namespace solder {

std::filesystem::path Keeper::sound_path() const {
  return std::filesystem::path(path_).replace_extension(".sound" + path_.extension().string());
}

std::string Keeper::holdings() const {
  if (!step_) return "nothing was written";
  std::string newest = str("{} holds step {}", path_.string(), *step_);
  if (is_sound_ || !sound_step_) return newest;
  return str("{}; {} holds step {}, from before the loss rose", newest, sound_path().string(),
             *sound_step_);
}

void Keeper::note_resumed(int64_t step) {
  step_ = step;
  is_sound_ = false;
}

void Keeper::judge(int64_t step, bool is_sound) {
  if (step_ == step) is_sound_ = is_sound;
}

void Keeper::keep_if_sound() {
  std::error_code none;
  if (!is_sound_ || sound_step_ == step_ || !std::filesystem::is_regular_file(path_, none)) return;
  if (!link_over(std::filesystem::canonical(path_, none), sound_path())) {
    const MappedFile old = MappedFile::open(path_);
    PendingFile copy(sound_path(), {path_});
    copy.write({old.bytes.get(), old.size});
    copy.commit();
  }
  sound_step_ = step_;
}

void Keeper::save(const Checkpoint& checkpoint) {
  wait();
  if (step_ == checkpoint.progress.steps) return;
  keep_if_sound();
  checkpoint.save(path_, sources_);
  note_resumed(checkpoint.progress.steps);
}

void Keeper::save_apart(const Checkpoint& checkpoint) {
  wait();
  if (step_ == checkpoint.progress.steps) return;
  writers_step_ = checkpoint.progress.steps;
  writer_ = ::fork();
  if (writer_ != 0) return;
  ::setsid();
  try {
    save(checkpoint);
  } catch (...) {
    ::_exit(1);
  }
  ::_exit(0);
}

void Keeper::wait() {
  int status = 1;
  if (writer_ > 0) TEMP_FAILURE_RETRY(::waitpid(writer_, &status, 0));
  writer_ = 0;
  if (status != 0) return;
  if (is_sound_) sound_step_ = step_;
  note_resumed(writers_step_);
}

}  // namespace solder
