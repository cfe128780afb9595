#include "common.h"

#include <algorithm>
#include <charconv>
#include <iostream>
#include <ranges>
#include <set>

#include "solder/ir/bodies.h"
#include "solder/ir/file.h"
#include "solder/ir/text.h"
#include "solder/passes/training.h"
#include "solder/runtime/data.h"

namespace solder::cli {

// Each line is one write: mpirun may put the start of one that comes in parts on the wrong stream.
void Console::write_line(std::string_view line) const {
  if (is_silent_) return;
  (wants_json_ ? std::cerr : std::cout) << printable(line) + '\n' << std::flush;
}

Exit Console::finish(Exit status) const {
  if (wants_json_ && !is_silent_)
    std::cout << json_.dump(2, ' ', true, Json::error_handler_t::replace) << '\n';
  return status;
}

void warn(const std::string& text) { std::cerr << str("solder: warning: {}\n", printable(text)); }

void note(const std::string& text) { std::cerr << str("solder: note: {}\n", printable(text)); }

void check_paths(const Arguments& a, bool output_is_model) {
  std::vector<std::string> read = {a.model, a.other_model, a.data, a.eval, a.weights};
  read.insert(read.end(), a.rules.begin(), a.rules.end());
  read.insert(read.end(), a.plugins.begin(), a.plugins.end());
  std::error_code none;
  for (const std::string& folder : {a.data, a.eval}) {
    for (const auto& entry : std::filesystem::directory_iterator(folder, none)) {
      if (has_extension(entry, ".npy") || entry.path().filename().string().starts_with("input_"))
        read.push_back(entry.path());
    }
  }
  std::set<std::filesystem::path> places;
  for (const std::string* written : {&a.output, &a.report, &a.trace, &a.checkpoint}) {
    if (written->empty() || std::filesystem::is_character_file(*written, none)) continue;
    if (!places.insert(std::filesystem::weakly_canonical(std::filesystem::absolute(*written), none))
             .second)
      fail("cannot write {} twice", *written);
    const bool is_in_place = written == &a.output && output_is_model;
    const auto is_written = [&](const std::string& path) { return is_same_file(path, *written); };
    if (std::filesystem::is_regular_file(*written, none) &&
        (std::any_of(read.begin() + is_in_place, read.end(), is_written) ||
         (written != &a.checkpoint && is_written(a.resume))))
      fail("cannot write {}: this command reads it", *written);
  }
}

void spare_weights(const Graph& graph, const std::string& written) {
  for (const std::string& file : graph.header().files) {
    if (is_same_file(file, written)) fail("cannot write {}: this command reads it", written);
  }
}

void prepare(Graph& graph, const Arguments& arguments) {
  if (arguments.freeze_weights == true) {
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
  return arguments.chosen_device({.threads = arguments.threads, .warn = warn});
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
  if (inputs.empty() && !std::ranges::all_of(graph.inputs(), &Value::stored))
    fail("the model's input was not given: {} holds no array, as NAME.npy or input_K.pb",
         arguments.data);
  for (const std::string& text : drop_spare_arrays(inputs, graph)) note(text);
  for (const Value* input : graph.inputs()) {
    if (inputs.contains(lengths_of(input->name())) && !graph.find(lengths_of(input->name())))
      fail("the examples of {} are of uneven length, which only train pads", *input);
  }
  for (const std::string& text : convert_inputs(inputs, graph)) note(text);
  return inputs;
}

std::map<std::string, size_t> op_counts(const Graph& graph) {
  std::map<std::string, size_t> counts;
  for (const Node* node : all_nodes(graph)) {
    const std::string& domain = node->foreign().domain;
    ++counts[domain.empty() ? node->op() : domain + "." + node->op()];
  }
  return counts;
}

std::string counted(size_t count, const char* noun) {
  return str("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace solder::cli
