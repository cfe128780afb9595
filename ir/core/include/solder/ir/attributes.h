#pragma once

#include <concepts>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "solder/ir/error.h"
#include "solder/ir/tensor.h"

namespace solder {

class Graph;

/// An attribute's value, in one of ONNX's types. Only an op for plans may have a graph.
struct Attribute {
  std::variant<int64_t, float, std::string, Ints, std::vector<float>, Tensor,
               std::shared_ptr<const Graph>>
      value;

  // NOLINTBEGIN(google-explicit-constructor): attributes are written as {"axis", -1}.
  Attribute(std::integral auto number) : value(static_cast<int64_t>(number)) {}
  Attribute(std::floating_point auto number) : value(static_cast<float>(number)) {}
  Attribute(const char* text) : value(std::string(text)) {}
  Attribute(std::string text) : value(std::move(text)) {}
  Attribute(Ints numbers) : value(std::move(numbers)) {}
  Attribute(std::vector<float> numbers) : value(std::move(numbers)) {}
  Attribute(Tensor tensor) : value(std::move(tensor)) {}
  Attribute(std::shared_ptr<const Graph> graph) : value(std::move(graph)) {}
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

  /// As a struct, whose `each(field)` calls `field(name, member)` for each member, or
  /// `field.required(name, member)` for one that has no default.
  template <class Struct>
  Struct as() const {
    Struct result;
    result.each(Reader{*this});
    return result;
  }
  /// The defaults of such structs, for an `OpDef`.
  template <class... Structs>
  static Attributes defaults() {
    Attributes result;
    (Structs().each(Lister{result}), ...);
    return result;
  }

  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }
  bool operator==(const Attributes& other) const;

 private:
  struct Reader {
    const Attributes& from;

    template <class T>
    void required(std::string_view name, T& member) const {
      member = from.get<std::conditional_t<std::is_same_v<T, bool>, int64_t, T>>(name);
    }
    template <class T>
    void operator()(std::string_view name, T& member) const {
      if (from.has(name)) required(name, member);
    }
    template <class T>
    void operator()(std::string_view name, std::optional<T>& member) const {
      if (from.has(name)) required(name, member.emplace());
    }
  };
  struct Lister {
    Attributes& to;

    void required(const char* /*name*/, const auto& /*member*/) const {}
    void operator()(const char* name, const auto& member) const { to.set(name, member); }
    template <class T>
    void operator()(const char* /*name*/, const std::optional<T>& /*member*/) const {}
  };

  std::vector<Entry> entries_;
};

}  // namespace solder
