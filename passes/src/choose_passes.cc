// From names and options, as a command line has them, to passes.
#include <algorithm>
#include <charconv>
#include <map>
#include <ranges>

#include "solder/passes/pass.h"

namespace solder {
namespace {

template <class T>
std::optional<T> number_in(std::string_view text) {
  T number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number)
                                                                  : std::nullopt;
}

template <class T>
Attribute list_value(const std::string& text) {
  std::vector<T> numbers;
  for (const auto part : std::views::split(text, ',')) {
    const std::optional<T> number = number_in<T>({part.begin(), part.end()});
    if (!number) return text;
    numbers.push_back(*number);
  }
  return numbers;
}

/// In the type of `usual`, which may be null, if it can be read so.
Attribute option_value(const std::string& text, const Attribute* usual) {
  if (usual && std::holds_alternative<std::string>(usual->value)) return text;
  if (usual && std::holds_alternative<Ints>(usual->value)) return list_value<int64_t>(text);
  if (usual && std::holds_alternative<std::vector<float>>(usual->value))
    return list_value<float>(text);
  if (text == "true" || text == "false") return text == "true";
  if (const auto integer = number_in<int64_t>(text)) return *integer;
  if (const auto real = number_in<float>(text)) return *real;
  return text;
}

void set_options(std::vector<Pass>& passes, const std::vector<std::string>& settings) {
  std::map<std::string, Attributes> chosen;
  for (const std::string& text : settings) {
    const size_t equals = text.find('=');
    const size_t dot = text.rfind('.', equals);
    if (equals == std::string::npos || dot == std::string::npos)
      fail("--option takes PASS.NAME=VALUE, not '{}'", text);
    const Pass pass = new_pass(text.substr(0, dot));
    const std::string name = text.substr(dot + 1, equals - dot - 1);
    chosen[pass.name].set(name, option_value(text.substr(equals + 1), pass.options.find(name)));
  }
  for (const auto& [name, options] : chosen) {
    const Pass configured = new_pass(name, options);
    if (std::ranges::count(passes, name, &Pass::name) == 0)
      fail("pass '{}' has an --option, but does not run; name it in --passes", name);
    std::ranges::replace(passes, name, configured, &Pass::name);
  }
}

}  // namespace

std::vector<Pass> choose_passes(const std::vector<std::string>& names,
                                const std::vector<std::string>& options,
                                const std::vector<Pass>& own) {
  std::vector<Pass> passes = names.empty() ? default_passes(own) : std::vector<Pass>();
  for (const std::string& name : names) {
    const auto found = std::ranges::find(own, name, &Pass::name);
    passes.push_back(found != own.end() ? *found : new_pass(name));
  }
  set_options(passes, options);
  return passes;
}

}  // namespace solder
