#include "report.h"

#include <unordered_map>

#include "report_page.h"
#include "solder/ir/file.h"
#include "solder/ir/text.h"

namespace solder::cli {
namespace {

/// Each box is [kind, title, detail, the boxes that it reads], after those.
Json describe_graph(const Graph& graph) {
  Json boxes = Json::array();
  std::unordered_map<const Value*, size_t> places;
  const auto add = [&](const char* kind, const std::string& title, const std::string& detail,
                       const std::vector<size_t>& reads) {
    boxes.push_back(Json::array({kind, title, detail, reads}));
    return boxes.size() - 1;
  };
  const auto place_of = [&](const Value* value) {
    if (places.contains(value)) return places[value];
    const std::optional<double> number = value->scalar();
    const std::string name = value->name().empty() ? "constant" : value->name();
    return places[value] = add(value->constant() ? "constant" : "input",
                               number ? str("{:g}", *number) : name, to_string(value->type()), {});
  };
  for (const Node* node : graph.nodes()) {
    std::vector<size_t> reads;
    for (const Value* input : node->inputs()) {
      if (input) reads.push_back(place_of(input));
    }
    const std::string name =
        node->name().empty() && node->output() ? node->output()->name() : node->name();
    const size_t place = add("node", call_text(*node), name, reads);
    for (const Value* output : node->outputs()) places[output] = place;
  }
  for (const Graph::Output& output : graph.outputs())
    add("output", output.name, to_string(output.value->type()), {place_of(output.value)});
  return boxes;
}

void make_printable(Json& json) {
  if (json.is_string()) json = printable(json.get_ref<const std::string&>());
  if (json.is_array()) std::for_each(json.begin(), json.end(), make_printable);
  if (!json.is_object()) return;
  Json shown = Json::object();
  for (auto& [key, value] : json.get_ref<Json::object_t&>())
    make_printable(shown[printable(key)] = std::move(value));
  json = std::move(shown);
}

}  // namespace

Json describe_rewrite(const std::string& pass, std::string_view rule, const Region& region) {
  return {{"pass", pass},
          {"rule", rule},
          {"before", describe_graph(region.before)},
          {"after", describe_graph(region.after)}};
}

void write_report(const Console& console, const Arguments& arguments, Json facts) {
  facts["model"] = std::filesystem::path(arguments.model).filename().string();
  make_printable(facts);
  // With no '<' in it, no name can end the element that holds the facts.
  std::string data;
  for (const char c : facts.dump()) data += c == '<' ? "\\u003c" : std::string(1, c);
  constexpr std::string_view kPlace = "FACTS";
  std::string page(kReportPage);
  write_file(arguments.report, page.replace(page.find(kPlace), kPlace.size(), data));
  console.say("wrote {}", arguments.report);
}

}  // namespace solder::cli
