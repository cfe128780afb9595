#include "judges.h"

#include "near_ties.h"

namespace solder {

std::unique_ptr<OnnxRuntime> start_original(const std::optional<ModelFile>& file,
                                            const Graph& graph) {
  return file ? std::make_unique<OnnxRuntime>(examine(*file), graph) : nullptr;
}

Verdict defective(std::string how, Judge judge, std::string judge_name) {
  return {.kind = Verdict::Kind::differ,
          .difference = mismatch("", std::move(how)),
          .judge = judge,
          .judge_name = std::move(judge_name)};
}

Judges::Judges(const Dispute& dispute, std::shared_ptr<Device> device, const VerifyOptions& options)
    : dispute_(dispute),
      device_(std::move(device)),
      options_(options),
      hearing_(dispute.original, dispute.changed, options),
      own_original_(own_runner(dispute.original, device_, options.seed)),
      own_changed_(own_runner(dispute.changed, device_, options.seed, Fusing::as_usual)),
      guard_(dispute.original, options.seed),
      outside_original_(dispute.original_file) {
  if (dispute.original_file && dispute.changed_file) {
    seat_onnxruntime();
  } else {
    excuse_ = "the graph cannot be saved";
  }
}

void Judges::seat_onnxruntime() {
  const Examination& first = outside_original_->file();
  const Examination second = examine(*dispute_.changed_file, &first);
  if (dispute_.is_own_work && first.complaint.empty() && !second.complaint.empty()) {
    defect_ =
        defective("the file is invalid: " + second.complaint, Judge::solder, "ONNX's checker");
    return;
  }
  // On a CPU it computes most 16-bit ops in float32, which would hide their overflow.
  if (tolerance().across_precisions) {
    excuse_ = "the precisions differ";
    return;
  }
  outside_original_->rewind();
  constexpr int kPatience = 4;
  outside_changed_.emplace(second, dispute_.changed, kPatience);
  draws_masks_ = first.has_inner_dropout || has_live_dropout(dispute_.original);
  // Solder plans while ONNX Runtime loads.
  failure_of([&] {
    own_changed_->prepare(
        generate_inputs(dispute_.original, options_.sizes, options_.seed, options_.inputs));
  });

  const bool takes_original = !outside_original_->refusal();
  const std::optional<Failure> refusal =
      takes_original ? outside_changed_->refusal() : outside_original_->refusal();
  if (takes_original && refusal && !refusal->is_beyond_reach) {
    const bool may_be_foreign = !dispute_.is_own_work || hearing_.gains_an_undefined_op();
    const bool is_unknown = refusal->reason.find(" registered ") != std::string::npos;
    if (!may_be_foreign || !is_unknown)
      defect_ = defective("the file does not load: " + refusal->reason, Judge::onnxruntime,
                          outside_changed_->title());
  }
  if (!refusal) return;
  excuse_ = refusal->reason + (takes_original ? "; it does load the original" : "");
  outside_changed_.reset();
}

Finding Judges::hear(const Tensors& inputs) {
  bool is_final = false;
  std::optional<Finding> outside;
  const std::string objection = outside_changed_ ? guard_.objection_to(inputs) : "";
  if (excuse_.empty()) excuse_ = objection;
  if (outside_changed_ && objection.empty()) {
    for (OnnxRuntime* side : {outside_original_, &*outside_changed_}) side->prepare(inputs);
    outside = draws_masks_ ? try_in_onnxruntime(inputs) : hear_onnxruntime(inputs, is_final);
  }
  if (outside && (outside->differs() || is_final)) return *outside;
  const Finding own = hear_solder(*own_original_, *own_changed_, inputs);
  return outside && !own.differs() ? *outside : own;
}

Finding Judges::hear_solder(Runner& original, Runner& changed, const Tensors& inputs) const {
  Hearing::Sides sides{original, changed};
  Finding finding = hearing_.hold(sides, inputs);
  if (!finding.agrees() && tolerance().across_precisions && options_.steps == 1) {
    if (const auto deferring = defer_on_near_ties(dispute_.original, dispute_.changed, device_,
                                                  options_.seed, tolerance())) {
      Hearing::Sides lenient{*deferring, changed};
      if (const Finding second = hearing_.hold(lenient, inputs); second.agrees()) finding = second;
    }
  }
  finding.verdict.judge_name = "Solder";
  return finding;
}

// Empty if it has no opinion. That is final if Solder's run of the changed graph agrees with it,
// which saves Solder a run of the original; or if the original runs, but not on these inputs.
// Solder draws other random numbers, so it is no witness of a model that has any.
std::optional<Finding> Judges::hear_onnxruntime(const Tensors& inputs, bool& is_final) {
  const bool draws = outside_original_->file().draws_numbers;
  Hearing::Sides sides{*outside_original_, *outside_changed_, true,
                       draws ? nullptr : own_changed_.get()};
  sides.is_repeatable = !draws;
  Finding finding = hearing_.hold(sides, inputs);
  if (finding.verdict.kind == Verdict::Kind::unverified && !finding.is_in_doubt) {
    for (OnnxRuntime* side : {outside_original_, &*outside_changed_}) side->rewind();
    if (excuse_.empty()) excuse_ = finding.verdict.reason;
    is_final = finding.are_inputs_unfit && has_outside_opinion_;
    return is_final ? std::optional(finding) : std::nullopt;
  }
  has_outside_opinion_ = true;
  is_final = finding.agrees() && (draws || sides.witness);
  finding.verdict.judge = Judge::onnxruntime;
  finding.verdict.judge_name = outside_original_->title();
  if (!finding.agrees() || !finding.needed_noise || is_too_long_for_reference(inputs))
    return finding;

  const std::shared_ptr<Device> reference = make_device("reference");
  const Finding ruling =
      hear_solder(*own_runner(dispute_.original, reference, options_.seed),
                  *own_runner(dispute_.changed, reference, options_.seed), inputs);
  if (ruling.verdict.kind == Verdict::Kind::unverified && !ruling.is_in_doubt) return finding;
  if (!ruling.agrees()) finding = ruling;
  finding.verdict.judge = Judge::reference;
  finding.verdict.judge_name = outside_original_->title() + " and the reference device";
  return finding;
}

bool Judges::is_too_long_for_reference(const Tensors& inputs) const {
  return !failure_of([&] { own_changed_->step(0, inputs); }) &&
         own_changed_->flops() > limits::kReferenceFlops;
}

// Its masks are its own, so it can only tell that the second file fails where the first does not.
std::optional<Finding> Judges::try_in_onnxruntime(const Tensors& inputs) {
  excuse_ = "dropout is live";
  if (failure_of([&] { outside_original_->step(0, inputs); })) return std::nullopt;
  const auto failure = failure_of([&] { outside_changed_->step(0, inputs); });
  if (!failure || failure->is_beyond_reach) return std::nullopt;
  return Finding{defective("the file does not run: " + failure->reason, Judge::onnxruntime,
                           outside_changed_->title())};
}

}  // namespace solder
