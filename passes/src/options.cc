// A pass's typed options.
#include "builtin.h"

namespace solder {
namespace {

const char* type_name(const Attribute& option) {
  constexpr const char* kNames[] = {"an integer",         "a number",          "a string",
                                    "a list of integers", "a list of numbers", "a tensor"};
  return kNames[option.value.index()];
}

}  // namespace

Pass with_options(const Attributes& defaults, const std::function<Pass(const Attributes&)>& make) {
  Pass pass = make(defaults);
  pass.options = defaults;
  pass.configure = make;
  return pass;
}

Pass passes::configured(const Pass& pass, const Attributes& options) {
  Attributes all = pass.options;
  for (const auto& [name, value] : options) {
    const Attribute* usual = pass.options.find(name);
    if (!usual) {
      std::vector<std::string> names;
      for (const auto& option : pass.options) names.push_back(option.first);
      fail("pass '{}' has no option '{}'; it takes {}", pass.name, name,
           names.empty() ? "none" : join(names));
    }
    const auto* integer = std::get_if<int64_t>(&value.value);
    all.set(name, integer && std::holds_alternative<float>(usual->value)
                      ? Attribute(static_cast<float>(*integer))
                      : value);
    if (all.find(name)->value.index() != usual->value.index())
      fail("option '{}' of pass '{}' is {}, but was given {}", name, pass.name, type_name(*usual),
           type_name(value));
  }
  try {
    return with_options(all, pass.configure);
  } catch (const Error& error) {
    fail("pass '{}': {}", pass.name, error.what());
  }
}

}  // namespace solder
