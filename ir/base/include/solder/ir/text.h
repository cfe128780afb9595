#pragma once

#include <string>
#include <string_view>

namespace solder {

/// As UTF-8 with no byte-order mark, and lines that end in LF or CRLF. With a mark, `bytes` may be
/// UTF-16.
std::string decode_text(std::string_view bytes);
/// Whether a file that starts so is text.
bool is_text(std::string_view head);

/// Spells out, as in `\x1b`, whatever could steer a terminal or reorder its line, and bytes that
/// are not UTF-8. Names in a model may hold any.
std::string printable(std::string_view text);

/// Whether `name` is `glob`, or fits its wildcards.
bool matches_glob(const std::string& glob, const std::string& name);

}  // namespace solder
