#include "appraisal.h"

#include "judges.h"

namespace solder {
namespace {

std::optional<ModelFile> saved_in_memory(const Graph& graph) {
  std::optional<ModelFile> file;
  failure_of([&] { file = ModelFile::from_graph(graph); });
  return file;
}

}  // namespace

std::optional<ModelFile> file_of(const Graph& graph) {
  const std::optional<ModelFile> source = ModelFile::source_of(graph);
  return source ? source : saved_in_memory(graph);
}

Appraisal::Appraisal(Graph original, const OptimizeOptions& options,
                     const std::optional<ModelFile>& source)
    : original_(std::move(original)),
      options_(options),
      source_(start_original(source, original_)) {}

Verdict Appraisal::of_file(const ModelFile& file, VerifyOptions how) const {
  std::optional<Graph> changed;
  if (const auto failure = failure_of([&] { changed = file.load(original_.registry()); }))
    return defective("the file does not load: " + failure->reason, Judge::solder, "Solder");
  return judge(*changed, file, std::move(how));
}

Verdict Appraisal::as_saved(const Graph& changed, VerifyOptions how) const {
  const std::optional<ModelFile> file = writes_files_ ? saved_in_memory(changed) : std::nullopt;
  return file ? of_file(*file, std::move(how)) : in_memory(changed, std::move(how));
}

Verdict Appraisal::in_memory(const Graph& changed, VerifyOptions how) const {
  return judge(changed, std::nullopt, std::move(how));
}

// It is the writer if Solder reads something else in the new file than it has in memory. If it
// reads the same, then it has misread one of two files that differ, and the first is not its own.
bool Appraisal::is_misread(const VerifyOptions& how) const {
  bool is_kept = false;
  failure_of([&] {
    const ModelFile file = ModelFile::from_graph(original_);
    const Graph again = file.load(original_.registry());
    is_kept = examine(file).complaint.empty() && are_saved_alike(original_, again) &&
              in_memory(again, how).kind != Verdict::Kind::differ;
  });
  return is_kept;
}

Verdict Appraisal::judge(const Graph& changed, const std::optional<ModelFile>& file,
                         VerifyOptions how) const {
  // The user's tolerance is for a conversion, if there is one. It would hide a wrong fusion.
  const bool is_converted = gains_a_narrow_type(original_, changed);
  const Graph& narrowest = is_converted ? changed : original_;
  how.tolerance = options_.conversions.empty() || is_converted
                      ? Tolerance::of(original_, narrowest, options_.rtol, options_.atol)
                      : Tolerance::of(original_, narrowest);
  how.seed = options_.seed;
  return settle({original_, changed, source_.get(), file, true}, options_.device, how);
}

}  // namespace solder
