#include "solder/ir/text.h"

#include <fnmatch.h>

#include <algorithm>
#include <locale>

#include "solder/ir/error.h"

namespace solder {
namespace {

template <class Unit>
const auto& utf8_converter() {
  return std::use_facet<std::codecvt<Unit, char8_t, std::mbstate_t>>(std::locale::classic());
}

bool is_utf16(std::string_view bytes) {
  return bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff");
}

bool steers(char32_t c) {
  return c < ' ' || (c >= 0x7f && c <= 0x9f) || c == 0x61c || c == 0x200e || c == 0x200f ||
         (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

std::string from_utf16(std::string_view bytes) {
  const size_t high = bytes[0] == '\xff' ? 1 : 0;
  const auto byte = [&](size_t i) { return static_cast<unsigned char>(bytes[i]); };
  std::u16string units;
  for (size_t i = 2; i + 1 < bytes.size(); i += 2)
    units += static_cast<char16_t>(byte(i + high) << 8 | byte(i + 1 - high));
  std::u8string text(3 * units.size(), 0);
  std::mbstate_t state{};
  const char16_t* read = nullptr;
  char8_t* written = nullptr;
  utf8_converter<char16_t>().out(state, units.data(), units.data() + units.size(), read,
                                 text.data(), text.data() + text.size(), written);
  if (read != units.data() + units.size() || bytes.size() % 2 != 0)
    fail("its UTF-16 text is damaged at byte {}", 2 + 2 * (read - units.data()));
  return {text.data(), written};
}

}  // namespace

std::string decode_text(std::string_view bytes) {
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.remove_prefix(3);
  std::string text = is_utf16(bytes) ? from_utf16(bytes) : std::string(bytes);
  // A comment would otherwise run to the end of the file.
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  return text;
}

bool is_text(std::string_view head) {
  return is_utf16(head) || std::ranges::none_of(head, [](unsigned char c) {
           return c < ' ' && c != '\t' && c != '\n' && c != '\r' && c != '\f';
         });
}

std::string printable(std::string_view text) {
  const auto& converter = utf8_converter<char32_t>();
  std::string shown;
  while (!text.empty()) {
    const auto* first = reinterpret_cast<const char8_t*>(text.data());
    const char8_t* next = first;
    char32_t character = 0;
    char32_t* end = nullptr;
    std::mbstate_t state{};
    converter.in(state, first, first + text.size(), next, &character, &character + 1, end);
    if (next == first || character < 0x80) {
      shown += steers(character) ? str("\\x{:02x}", unsigned{*first}) : std::string(1, text[0]);
    } else {
      shown += steers(character) ? str("\\u{:04x}", unsigned{character}) : std::string(first, next);
    }
    text.remove_prefix(std::max<size_t>(1, next - first));
  }
  return shown;
}

bool matches_glob(const std::string& glob, const std::string& name) {
  return name == glob || fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

}  // namespace solder
