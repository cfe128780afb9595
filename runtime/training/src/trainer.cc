#include "solder/runtime/trainer.h"

#include "trainer_state.h"

namespace solder {

Trainer::Trainer(Graph model, Tensors data, TrainOptions options)
    : state_(std::make_unique<State>(std::move(model), std::move(data), std::move(options))) {}
Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

double Trainer::step() { return state_->step(); }
double Trainer::step(const Tensors& batch, const Tensors& on_device) {
  return state_->step(batch, on_device);
}
int64_t Trainer::steps_done() const { return state_->progress.steps; }
int64_t Trainer::batches_done() const { return state_->progress.batches; }
std::vector<std::string> Trainer::weight_names() const { return state_->weight_names(); }
int64_t Trainer::steps_per_epoch() const { return state_->steps_per_epoch(); }
int64_t Trainer::step_ending_epoch(int64_t epochs) const {
  return state_->step_ending_epoch(epochs);
}
void Trainer::set_schedule(const Schedule& schedule) { state_->set_schedule(schedule); }
Ints Trainer::next_rows() { return state_->next_rows(); }
Evaluation Trainer::evaluate(const Tensors& data, const Tensors& on_device) {
  return state_->evaluate(data, on_device);
}

Graph Trainer::trained_model(bool keeps_training_mode) const {
  Graph model = state_->trained_model();
  if (!keeps_training_mode && !is_training_graph(model)) set_evaluation_mode(model);
  return model;
}

Tensors Trainer::trained_weights() const {
  return module_weights(state_->trained_model(), state_->weight_names());
}

std::optional<Tensor> Trainer::state(const std::string& name) const {
  return state_->state_named(name);
}
std::optional<Tensor> Trainer::state(StateRole role) const { return state(state_->name_of(role)); }
Device& Trainer::device() const { return *state_->options.device; }
const std::vector<std::string>& Trainer::parameters() const { return state_->graphs().parameters; }
const std::vector<std::string>& Trainer::notes() const { return state_->graphs().notes; }

void Trainer::save_checkpoint(const std::filesystem::path& path) const {
  const auto save = [&] { state_->checkpoint().save(path, state_->model().header().files); };
  state_->shards ? state_->shards->on_first(save) : save();
}

void Trainer::resume(const std::filesystem::path& path) {
  state_->resume(Checkpoint::load(path, state_->model()), path);
}

}  // namespace solder
