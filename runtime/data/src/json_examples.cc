#include "json_examples.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "solder/ir/text.h"
#include "solder/runtime/data.h"

namespace solder {
namespace {

using Json = nlohmann::json;

/// What the examples have under one key.
class Column {
 public:
  void add(const Json& value, int64_t example) {
    if (!fault_.empty()) return;
    try {
      require_examples(example);
      append(value, 0);
      lengths_.push_back(std::ssize(value));
    } catch (const Error& error) {
      fault_ = str("example {} {}", std::ssize(lengths_) + 1, error.what());
    }
  }

  /// Adds its array to `arrays`, in the type of `input` if there is one.
  void finish(const std::string& name, int64_t examples, const Value* input, Tensors& arrays) {
    if (fault_.empty() && std::ssize(lengths_) < examples)
      fault_ = str("example {} lacks it", std::ssize(lengths_) + 1);
    if (!fault_.empty() && input) fail("'{}' is no array: {}", name, fault_);
    if (!fault_.empty()) {
      arrays[name] = {};
      return;
    }
    const bool is_even = std::ranges::count(lengths_, lengths_[0]) == examples;
    Ints sizes = sizes_;
    if (is_even) {
      sizes.insert(sizes.begin(), examples);
    } else {
      sizes[0] = 0;
      for (const int64_t length : lengths_) sizes[0] += length;
      arrays[lengths_of(name)] = Tensor::ints(lengths_);
    }
    const Tensor array = elements(sizes, input && input->dtype() == DType::boolean);
    arrays[name] = input ? convert_for(*input, array) : array;
  }

 private:
  void require_examples(int64_t count) const {
    if (std::ssize(lengths_) < count) fail("lacks it");
  }

  /// Only the first axis may differ between examples.
  void append(const Json& value, size_t depth) {
    constexpr size_t kMostAxes = 8;
    if (!value.is_array()) return append_number(value, depth);
    if (depth == rank_.value_or(kMostAxes)) fail("has a list where a number belongs");
    if (depth == sizes_.size()) sizes_.push_back(std::ssize(value));
    if (depth > 0 && sizes_[depth] != std::ssize(value)) fail("has inner lists of another length");
    for (const Json& element : value) append(element, depth + 1);
  }

  void append_number(const Json& value, size_t depth) {
    if (!value.is_number() && !value.is_boolean()) fail("has a JSON {}", value.type_name());
    if (depth != sizes_.size()) fail("has a number where a list belongs");
    rank_ = depth;
    const bool is_float = value.is_number_float() || value > INT64_MAX;
    if (is_float && floats_.empty()) floats_.assign(integers_.begin(), integers_.end());
    if (is_float || !floats_.empty()) {
      floats_.push_back(value.is_boolean() ? value.get<bool>() : value.get<double>());
    } else {
      integers_.push_back(value.is_boolean() ? value.get<bool>() : value.get<int64_t>());
    }
  }

  Tensor elements(const Ints& sizes, bool may_be_flags) const {
    if (!floats_.empty()) return Tensor::of(DType::float64, sizes, floats_);
    const Tensor array(DType::int64, sizes, std::string(Tensor::ints(integers_).bytes()));
    const auto is_flag = [](int64_t x) { return x == 0 || x == 1; };
    return may_be_flags && std::ranges::all_of(integers_, is_flag) ? array.as(DType::boolean)
                                                                   : array;
  }

  Ints lengths_;                // Of each example.
  Ints sizes_;                  // Of the first.
  std::optional<size_t> rank_;  // Once a number has shown it.
  Ints integers_;
  std::vector<double> floats_;  // All of the numbers, if one is no integer.
  std::string fault_;
};

}  // namespace

Tensors parse_json_examples(std::string_view bytes, const Graph& graph) {
  std::map<std::string, Column> columns;
  int64_t examples = 0;
  const auto add = [&](const Json& example) {
    if (!example.is_object())
      fail("example {} is a JSON {}, not an object", examples + 1, example.type_name());
    for (const auto& [name, value] : example.items()) columns[name].add(value, examples);
    ++examples;
  };
  std::istringstream text(decode_text(bytes));
  try {
    for (Json entry; !(text >> std::ws).eof();) {
      text >> entry;
      if (entry.is_array()) {
        std::ranges::for_each(entry, add);
      } else {
        add(entry);
      }
    }
  } catch (const Json::exception& error) {
    fail("the JSON after example {} is damaged: {}", examples, error.what());
  }
  Tensors arrays;
  for (auto& [name, column] : columns) {
    const auto input = std::ranges::find(graph.inputs(), name, &Value::name);
    column.finish(name, examples, input == graph.inputs().end() ? nullptr : *input, arrays);
  }
  return arrays;
}

}  // namespace solder
