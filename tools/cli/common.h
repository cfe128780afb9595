#pragma once

#include <map>
#include <nlohmann/json.hpp>

#include "arguments.h"
#include "solder/runtime/trainer.h"

namespace solder::cli {

using Json = nlohmann::ordered_json;

/// What a command says: lines for people, and with `--json` one object for programs.
class Console {
 public:
  explicit Console(const Arguments& arguments, bool is_silent = false)
      : wants_json_(arguments.json), is_silent_(is_silent) {}

  template <class... Args>
  void say(std::format_string<detail::Shown<Args>...> text, const Args&... args) const {
    write_line(str(text, args...));
  }
  Json& operator[](const char* key) { return json_[key]; }
  const Json& json() const { return json_; }
  /// Prints the object, if it is wanted.
  Exit finish(Exit status = Exit::done) const;

 private:
  void write_line(std::string_view line) const;

  bool wants_json_;
  bool is_silent_;
  Json json_ = Json::object();
};

void warn(const std::string& text);
void note(const std::string& text);

/// Throws if `written` is a file that `graph` was loaded from.
void spare_weights(const Graph& graph, const std::string& written);
/// Applies `--freeze-weights` and `--keep`.
void prepare(Graph& graph, const Arguments& arguments);

std::shared_ptr<Device> device_of(const Arguments& arguments);
InputSizes sizes_of(const Arguments& arguments);
/// Empty if no data was named.
Tensors data_of(const Arguments& arguments, const Graph& graph);

/// Those of `--plugin` and `--rules`.
std::vector<Pass> own_passes(const Arguments& arguments);
/// The passes that the arguments choose: by default, the usual ones. It has no device.
OptimizeOptions options_of(const Arguments& arguments);

void report_verdict(Console& console, const Verdict& verdict);
void report_culprit(Console& console, const Culprit& culprit);

double median_of(std::vector<double> values);
/// Times `repeat` more steps kernel by kernel, and prints a row for each op.
void report_profile(Console& console, Executor& executor, int repeat);
/// The events of one more step, for a trace in which `name` is thread `lane`.
Json trace_events(Executor& executor, const char* name, int lane);

std::map<std::string, size_t> op_counts(const Graph& graph);
std::string counted(size_t count, const char* noun);

}  // namespace solder::cli
