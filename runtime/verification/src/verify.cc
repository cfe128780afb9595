#include "solder/runtime/verify.h"

#include <set>

#include "appraisal.h"
#include "branches.h"
#include "inputs.h"
#include "judges.h"
#include "made_up.h"
#include "pieces.h"

namespace solder {
namespace {

/// Puts one set of inputs after another before the judges.
class Trials {
 public:
  Trials(const Dispute& dispute, const std::shared_ptr<Device>& device, Judges& judges,
         const VerifyOptions& options)
      : dispute_(dispute),
        original_(dispute.original),
        device_(device),
        judges_(judges),
        options_(options) {}

  void run_all() {
    const Ints usual = AxisSizes().choices;
    // A size of 1 broadcasts, so each axis is 1 with all the others, and without its neighbours.
    for (const Ints& choices : {usual, {1}, {1, 9, 1, 3, 1, 2}, {8, 1, 4, 1, 3, 1}})
      run(sizes_for(choices));
    const std::vector<Ints> rooms = awaits_room() ? find_room() : std::vector<Ints>{usual};
    const std::optional<InputSizes> sizes = sizes_for(rooms.front());
    if (!sizes) return;
    for (const Filling filling :
         {Filling::digits, Filling::flags_off, Filling::hidden_row, Filling::infinite_row})
      run(sizes, filling);
    for (const InputSizes& unequal : unequal_sizes(original_, *sizes, options_.sizes)) run(unequal);
    // One branch may need more room than another.
    for (const Ints& room : rooms) {
      if (is_over()) return;
      is_cramped_ = false;
      for (const Tensors& inputs : inputs_for_branches(original_, room, options_)) hear(inputs);
      if (!is_cramped_) return;
    }
  }

  Verdict verdict() const {
    Verdict verdict = verdict_.kind != Verdict::Kind::differ && doubt_ ? *doubt_ : verdict_;
    const std::string& excuse = judges_.excuse();
    if (verdict.kind == Verdict::Kind::agree && verdict.judge == Judge::solder)
      verdict.reason = excuse;
    if (verdict.kind == Verdict::Kind::agree && has_cut_)
      verdict.reason += str("{}in pieces, cut where rounding decides a choice",
                            verdict.reason.empty() ? "" : "; ");
    if (verdict.kind == Verdict::Kind::unverified && !doubt_ &&
        excuse.starts_with("ONNX Runtime") && excuse != verdict.reason)
      verdict.reason += "; " + excuse;
    return verdict;
  }

 private:
  // Between precisions the tolerance bounds a loss of accuracy, which grows with each sample.
  bool is_over() const {
    return verdict_.kind == Verdict::Kind::differ ||
           (judges_.tolerance().across_precisions && verdict_.trials > 0);
  }

  bool awaits_room() const {
    return (verdict_.trials == 0 || judges_.awaits_fitting_inputs()) && !doubt_ && !has_cut_;
  }

  /// Convolutions need room, and a Split may need even sizes. Returns the first choices of sizes
  /// that the original takes, and those that are larger still.
  std::vector<Ints> find_room() {
    std::vector<Ints> rooms = {{2, 64, 64, 2}, {2, 256, 256, 2}, {2, 512, 512, 2}};
    for (auto room = rooms.begin(); room != rooms.end(); ++room) {
      is_cramped_ = false;
      run(sizes_for(*room));
      if (!is_cramped_ || !awaits_room()) return {room, rooms.end()};
    }
    return {rooms.front()};
  }

  std::optional<InputSizes> sizes_for(const Ints& choices) {
    std::optional<InputSizes> sizes;
    attempt([&] { sizes = choose_sizes(original_, options_.sizes, options_.inputs, choices); });
    return sizes;
  }

  /// Does nothing if that was tried.
  void run(const std::optional<InputSizes>& sizes, Filling filling = Filling::plain) {
    const uint64_t seed = options_.seed + tried_.size();
    if (!sizes || is_over() ||
        !(filling == Filling::plain ? tried_.insert(*sizes).second
                                    : changes_any(filling, original_, *sizes)))
      return;
    Tensors inputs;
    if (attempt(
            [&] { inputs = make_up_inputs(original_, *sizes, seed, options_.inputs, filling); }))
      hear(inputs);
  }

  template <class Action>
  bool attempt(Action action) {
    const std::optional<Failure> failure = failure_of(action);
    if (failure) take({.reason = failure->reason});
    return !failure;
  }

  void hear(const Tensors& inputs) {
    if (is_over()) return;
    Finding finding = finding_on(inputs);
    is_cramped_ |= finding.are_inputs_unfit;
    if (finding.differs()) finding.verdict.inputs = inputs;
    if (finding.is_in_doubt) doubt_ = finding.verdict;
    take(std::move(finding.verdict));
  }

  // Doubt takes many runs, so once the pieces have settled one, they come first.
  Finding finding_on(const Tensors& inputs) {
    if (auto agreed = has_cut_ ? pieces_->agreement_on(inputs) : std::nullopt) return *agreed;
    Finding whole = judges_.hear(inputs);
    if (!whole.is_in_doubt || has_cut_ || doubt_) return whole;
    pieces_ = Pieces::of(dispute_, device_, options_);
    const std::optional<Finding> agreed = pieces_ ? pieces_->agreement_on(inputs) : std::nullopt;
    has_cut_ = agreed.has_value();
    return agreed.value_or(whole);
  }

  void take(Verdict verdict) {
    verdict.trials = verdict_.trials;
    if (verdict.kind == Verdict::Kind::unverified &&
        (verdict.trials > 0 || !verdict_.reason.empty()))
      return;
    if (verdict.kind == Verdict::Kind::agree && verdict.trials++ > 0) {
      verdict.difference = worse(verdict_.difference, verdict.difference);
      if (verdict.judge == Judge::solder || verdict_.judge == Judge::reference) {
        verdict.judge = verdict_.judge;
        verdict.judge_name = verdict_.judge_name;
      }
    }
    verdict_ = std::move(verdict);
  }

  const Dispute& dispute_;
  const Graph& original_;
  const std::shared_ptr<Device>& device_;
  Judges& judges_;
  const VerifyOptions& options_;
  std::set<InputSizes> tried_;
  Verdict verdict_;
  std::optional<Verdict> doubt_;
  std::unique_ptr<Pieces> pieces_;
  bool has_cut_ = false;
  bool is_cramped_ = false;  // The original has failed on some inputs since this was cleared.
};

}  // namespace

std::string to_string(Judge judge) {
  switch (judge) {
    case Judge::solder: return "solder";
    case Judge::onnxruntime: return "onnxruntime";
    case Judge::reference: return "reference";
  }
  return "";
}

std::string to_string(const Verdict& verdict) {
  if (verdict.kind == Verdict::Kind::unverified) return "unverified: " + verdict.reason;
  if (verdict.kind == Verdict::Kind::differ)
    return str("the results differ, by {}: {}", verdict.judge_name, verdict.difference);
  return str("verified by {}{}: {}", verdict.judge_name,
             verdict.reason.empty() ? "" : str(" ({})", verdict.reason), verdict.difference);
}

Verdict settle(const Dispute& dispute, const std::shared_ptr<Device>& device,
               const VerifyOptions& options) {
  AxisSizes axes = check_inputs(dispute.original, options.inputs);
  for (const auto& [name, sizes] : options.sizes)
    axes.bind(input_named(dispute.original, name), sizes);
  Judges judges(dispute, device, options);
  if (judges.defect()) return *judges.defect();
  Trials trials(dispute, device, judges, options);
  trials.run_all();
  return trials.verdict();
}

Verdict verify(const Graph& original, const Graph& changed, const std::shared_ptr<Device>& device,
               const VerifyOptions& options) {
  const auto first =
      start_original(options.original_file ? options.original_file : file_of(original), original);
  if (options.changed_file)
    return settle({original, changed, first.get(), options.changed_file}, device, options);
  const std::optional<ModelFile> second = file_of(changed);
  return settle(
      {original, second ? second->load(changed.registry()) : changed, first.get(), second}, device,
      options);
}

}  // namespace solder
