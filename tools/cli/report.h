#pragma once

#include "common.h"

namespace solder::cli {

/// What the page needs to draw both sides of a rewrite.
Json describe_rewrite(const std::string& pass, std::string_view rule, const Region& region);

/// Writes `--report`: report.html with `facts` in it, which are the command's JSON and more.
void write_report(const Console& console, const Arguments& arguments, Json facts);

}  // namespace solder::cli
