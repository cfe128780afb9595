#include "solder/ir/text.h"

#include <fnmatch.h>
#include <simdutf.h>

#include <algorithm>
#include <locale>
#include <span>

#include "solder/ir/error.h"

namespace solder {
namespace {

bool steers(char32_t c) {
  return c < ' ' || (c >= 0x7f && c <= 0x9f) || c == 0x61c || c == 0x200e || c == 0x200f ||
         (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

}  // namespace

std::string decode_text(std::string_view bytes) {
  const simdutf::encoding_type encoding = simdutf::BOM::check_bom(bytes.data(), bytes.size());
  bytes.remove_prefix(simdutf::BOM::bom_byte_size(encoding));
  std::string text(bytes);
  if (encoding == simdutf::UTF16_LE || encoding == simdutf::UTF16_BE) {
    const std::span units(reinterpret_cast<const char16_t*>(text.data()), text.size() / 2);
    std::string decoded(3 * units.size(), 0);
    decoded.resize(encoding == simdutf::UTF16_LE
                       ? simdutf::convert_utf16le_to_utf8(units, decoded)
                       : simdutf::convert_utf16be_to_utf8(units, decoded));
    if (decoded.empty() || text.size() % 2 != 0) fail("its UTF-16 text is damaged");
    text = std::move(decoded);
  }
  // A comment would otherwise run to the end of the file.
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  return text;
}

bool is_text(std::string_view head) {
  return simdutf::BOM::check_bom(head.data(), head.size()) != simdutf::unspecified ||
         std::ranges::none_of(head, [](unsigned char c) {
           return c < ' ' && c != '\t' && c != '\n' && c != '\r' && c != '\f';
         });
}

std::string printable(std::string_view text) {
  const auto& converter =
      std::use_facet<std::codecvt<char32_t, char8_t, std::mbstate_t>>(std::locale::classic());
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
