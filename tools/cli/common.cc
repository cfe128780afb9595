#include "common.h"

#include <charconv>
#include <iostream>
#include <ranges>

#include "solder/ir/file.h"
#include "solder/ir/text.h"
#include "solder/passes/training.h"
#include "solder/runtime/data.h"

namespace solder::cli {

void Console::write_line(std::string_view line) const {
  (wants_json_ ? std::cerr : std::cout) << printable(line) << '\n' << std::flush;
}

Exit Console::finish(Exit status) const {
  if (wants_json_) std::cout << json_.dump(2, ' ', true, Json::error_handler_t::replace) << '\n';
  return status;
}

void warn(const std::string& text) { std::cerr << "solder: warning: " << printable(text) << '\n'; }

void note(const std::string& text) { std::cerr << "solder: note: " << printable(text) << '\n'; }

void check_paths(const Arguments& a, bool output_is_model) {
  std::vector<std::string> read = {a.model, a.other_model, a.data};
  read.insert(read.end(), a.rules.begin(), a.rules.end());
  read.insert(read.end(), a.plugins.begin(), a.plugins.end());
  std::error_code none;
  for (const std::string* written : {&a.output, &a.report, &a.trace}) {
    if (!std::filesystem::is_regular_file(*written, none)) continue;
    for (const std::string& path :
         std::span(read).subspan(written == &a.output && output_is_model)) {
      if (is_same_file(path, *written)) fail("cannot write {}: this command reads it", *written);
    }
  }
  if (!a.report.empty() &&
      std::filesystem::weakly_canonical(std::filesystem::absolute(a.report), none) ==
          std::filesystem::weakly_canonical(
              std::filesystem::absolute(a.output.empty() ? "." : a.output), none))
    fail("the report and the model cannot both be written to {}", a.report);
}

void spare_weights(const Graph& graph, const std::string& written) {
  for (const std::string& file : graph.header().files) {
    if (is_same_file(file, written)) fail("cannot write {}: this command reads it", written);
  }
}

void prepare(Graph& graph, const Arguments& arguments) {
  if (arguments.freeze_weights) {
    freeze_defaults(graph);
  } else if (const size_t count = weights_listed_as_inputs(graph).size()) {
    note(
        str("the model lists its weights as inputs ({}), which a caller may override, so no pass "
            "can fold them; --freeze-weights makes them constants",
            count));
  }
  keep_nodes(graph, arguments.keep);
}

std::shared_ptr<Device> device_of(const Arguments& arguments) {
  if (arguments.tf32 && arguments.device != "cuda") fail("--tf32 needs --device cuda");
  return make_device(arguments.device, {arguments.threads, arguments.tf32, warn});
}

InputSizes sizes_of(const Arguments& arguments) {
  InputSizes all;
  for (const std::string& text : arguments.shapes) {
    const size_t equals = text.rfind('=');
    bool valid = equals != std::string::npos;
    Ints& sizes = all[text.substr(0, equals)];
    for (const auto word : std::views::split(std::string_view(text).substr(equals + 1), 'x')) {
      const char* last = word.data() + word.size();
      const auto [end, error] = std::from_chars(word.data(), last, sizes.emplace_back());
      valid = valid && error == std::errc() && end == last && sizes.back() >= 0;
    }
    if (!valid) fail("--shape takes NAME=SIZES, as in x=2x768x768, not '{}'", text);
  }
  return all;
}

Tensors data_of(const Arguments& arguments, const Graph& graph) {
  if (arguments.data.empty()) return {};
  Tensors inputs = load_inputs(arguments.data, graph);
  for (const std::string& text : convert_inputs(inputs, graph)) note(text);
  return inputs;
}

std::map<std::string, size_t> op_counts(const Graph& graph) {
  std::map<std::string, size_t> counts;
  for (const Node* node : graph.nodes()) {
    const std::string& domain = node->foreign().domain;
    ++counts[domain.empty() ? node->op() : domain + "." + node->op()];
  }
  return counts;
}

std::string counted(size_t count, const char* noun) {
  return str("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace solder::cli
