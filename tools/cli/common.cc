#include "common.h"

#include <algorithm>
#include <charconv>
#include <iostream>
#include <ranges>

#include "solder/runtime/data.h"

namespace solder::cli {

std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return text;
}

void Console::write_line(std::string line) const {
  (wants_json_ ? std::cerr : std::cout) << printable(std::move(line)) << '\n' << std::flush;
}

Exit Console::finish(Exit status) const {
  if (wants_json_) std::cout << json_.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
  return status;
}

void warn(const std::string& text) { std::cerr << "solder: warning: " << printable(text) << '\n'; }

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
  return arguments.data.empty() ? Tensors() : load_inputs(arguments.data, graph);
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
