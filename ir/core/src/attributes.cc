#include "solder/ir/attributes.h"

#include <algorithm>

#include "solder/ir/graph.h"

namespace solder {
namespace {

struct Printer {
  std::string operator()(int64_t number) const { return std::to_string(number); }
  std::string operator()(float number) const { return str("{}", number); }
  std::string operator()(const std::string& text) const { return '"' + text + '"'; }
  std::string operator()(const Ints& numbers) const { return list_text(numbers); }
  std::string operator()(const Tensor& tensor) const { return to_string(Type::of(tensor)); }
  std::string operator()(const std::shared_ptr<const Graph>& graph) const {
    return str("{} nodes", graph->node_count());
  }
  std::string operator()(const std::vector<float>& numbers) const {
    std::vector<std::string> parts(numbers.size());
    std::ranges::transform(numbers, parts.begin(), *this);
    return "[" + join(parts, ",") + "]";
  }
};

}  // namespace

bool Attribute::operator==(const Attribute& other) const = default;

std::string to_string(const Attribute& attribute) { return std::visit(Printer{}, attribute.value); }

Attributes::Attributes(std::initializer_list<Entry> entries) {
  for (const auto& [name, value] : entries) set(name, value);
}

const Attribute* Attributes::find(std::string_view name) const {
  const auto found = std::ranges::find(entries_, name, &Entry::first);
  return found == entries_.end() ? nullptr : &found->second;
}

void Attributes::set(std::string name, Attribute value) {
  erase(name);
  const auto place = std::ranges::lower_bound(entries_, name, {}, &Entry::first);
  entries_.emplace(place, std::move(name), std::move(value));
}

void Attributes::erase(std::string_view name) {
  std::erase_if(entries_, [&](const Entry& entry) { return entry.first == name; });
}

bool Attributes::operator==(const Attributes& other) const = default;

}  // namespace solder
