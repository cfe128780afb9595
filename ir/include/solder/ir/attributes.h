#pragma once

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "solder/ir/error.h"
#include "solder/ir/tensor.h"

namespace solder {

/// An attribute's value, in one of ONNX's types.
struct Attribute {
  std::variant<int64_t, float, std::string, Ints, std::vector<float>, Tensor> value;

  // NOLINTBEGIN(google-explicit-constructor): attributes are written as {"axis", -1}.
  Attribute(std::integral auto number) : value(static_cast<int64_t>(number)) {}
  Attribute(std::floating_point auto number) : value(static_cast<float>(number)) {}
  Attribute(const char* text) : value(std::string(text)) {}
  Attribute(std::string text) : value(std::move(text)) {}
  Attribute(Ints numbers) : value(std::move(numbers)) {}
  Attribute(std::vector<float> numbers) : value(std::move(numbers)) {}
  Attribute(Tensor tensor) : value(std::move(tensor)) {}
  // NOLINTEND(google-explicit-constructor)

  bool operator==(const Attribute& other) const;
};

std::string to_string(const Attribute& attribute);

/// A node's attributes, sorted by name.
class Attributes {
 public:
  using Entry = std::pair<std::string, Attribute>;

  Attributes() = default;
  Attributes(std::initializer_list<Entry> entries);

  const Attribute* find(std::string_view name) const;
  bool has(std::string_view name) const { return find(name) != nullptr; }
  void set(std::string name, Attribute value);
  void erase(std::string_view name);

  /// Throws if it is missing or has another type.
  template <class T>
  const T& get(std::string_view name) const {
    const Attribute* found = find(name);
    const T* value = found ? std::get_if<T>(&found->value) : nullptr;
    if (!value) fail("attribute '{}' {}", name, found ? "has the wrong type" : "is missing");
    return *value;
  }
  template <class T>
  T get_or(std::string_view name, const T& absent) const {
    return has(name) ? get<T>(name) : absent;
  }
  int64_t integer(std::string_view name) const { return get<int64_t>(name); }
  bool flag(std::string_view name) const { return integer(name) != 0; }
  float real(std::string_view name) const { return get<float>(name); }
  const std::string& text(std::string_view name) const { return get<std::string>(name); }

  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }
  bool operator==(const Attributes& other) const;

 private:
  std::vector<Entry> entries_;
};

}  // namespace solder
