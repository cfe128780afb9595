#include "solder/ir/error.h"

namespace solder {

std::string detail::format(std::string_view text, std::format_args args) {
  return std::vformat(text, args);
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) {
    if (&part != parts.data()) text += separator;
    text += part;
  }
  return text;
}

}  // namespace solder
