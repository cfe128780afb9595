#pragma once

#include <format>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace solder {

/// The one exception that Solder throws. Its message names the file, node or tensor at fault.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The device itself has failed, whatever the model. Nothing is to be concluded about that.
class DeviceFailure : public Error {
 public:
  using Error::Error;
};

namespace detail {

template <class T>
decltype(auto) shown(const T& value) {
  if constexpr (requires { to_string(value); }) {
    return to_string(value);
  } else {
    return (value);
  }
}

template <class T>
using Shown = const std::remove_reference_t<decltype(shown(std::declval<const T&>()))>&;

// Out of line: instantiating the formatting machinery costs seconds in every file.
std::string format(std::string_view text, std::format_args args);

}  // namespace detail

/// `std::format`, which also takes any type that has a `to_string`.
template <class... Args>
std::string str(std::format_string<detail::Shown<Args>...> text, const Args&... args) {
  return [&](const auto&... shown) {
    return detail::format(text.get(), std::make_format_args(shown...));
  }(detail::shown(args)...);
}

template <class... Args>
[[noreturn]] void fail(std::format_string<detail::Shown<Args>...> text, const Args&... args) {
  throw Error(str(text, args...));
}

std::string join(const std::vector<std::string>& parts, std::string_view separator = ", ");

}  // namespace solder
