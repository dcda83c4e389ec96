// The values of a template. They behave as Python's do, and all but namespaces are immutable.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/error.h"

namespace zerotrain::jinja {

// The most bytes in a string, and in all that a list or a dictionary holds.
constexpr int64_t kLargestValue = int64_t{1} << 26;

class Value;
struct Node;

using List = std::vector<Value>;
using Entries = std::vector<std::pair<std::string, Value>>;  // in the order of insertion

struct Undefined {
  std::string name;
};

// A JSON integer that does not fit in 64 bits. It prints exactly, and is a float in arithmetic.
struct LongInteger {
  std::string digits;
};

class Value {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Value(Undefined undefined = {}) : data_(std::move(undefined)) {}
  Value(std::nullptr_t none) : data_(none) {}
  Value(bool flag) : data_(flag) {}
  Value(int64_t number) : data_(number) {}
  Value(LongInteger number);
  Value(double number) : data_(number) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(std::string text);
  Value(List items);
  Value(Entries entries);
  // NOLINTEND(google-explicit-constructor)
  static Value tuple(List items);
  // The result of the `safe` filter: a string that HTML-escapes any plain string added to it.
  static Value markup(std::string text);
  static Value new_namespace(const Entries& entries);
  static Value macro(const Node& definition);
  // `text` must be valid JSON. Keys keep their order.
  static Value from_json(std::string_view text);

  bool defined() const { return !std::holds_alternative<Undefined>(data_); }
  bool is_none() const { return std::holds_alternative<std::nullptr_t>(data_); }
  bool is_boolean() const { return std::holds_alternative<bool>(data_); }
  bool is_namespace() const { return variant_ == Variant::kNamespace; }
  bool is_markup() const { return variant_ == Variant::kMarkup; }
  bool is_tuple() const { return variant_ == Variant::kTuple; }

  // Each accessor returns nothing for a value of another type. As in Python, a boolean is an
  // integer.
  std::optional<int64_t> integer() const;
  std::optional<double> number() const;
  const std::string* string() const { return shared<const std::string>(); }
  const List* list() const { return shared<const List>(); }
  const Entries* entries() const { return shared<Entries>(); }
  const LongInteger* long_integer() const { return shared<const LongInteger>(); }
  const Node* macro() const;

  // Returns an undefined value if this value has no such key.
  Value find(std::string_view key) const;
  // Sets an attribute of a namespace. Throws InputError for any other value.
  void assign(const std::string& key, const Value& value) const;

  bool truthy() const;
  // What a loop goes through: a list's items, a dictionary's keys, a string's characters.
  List items() const;
  bool operator==(const Value& other) const;

  // A rough count of the bytes that the value holds.
  int64_t weight() const { return weight_; }
  // Names the value for an error message, as in "a list" or "the undefined x".
  std::string description() const;

 private:
  enum class Variant : uint8_t { kPlain, kTuple, kNamespace, kMarkup };

  template <class Type>
  Type* shared() const {
    const auto* pointer = std::get_if<std::shared_ptr<Type>>(&data_);
    return pointer != nullptr ? pointer->get() : nullptr;
  }
  void include(const Value& part);

  std::variant<Undefined, std::nullptr_t, bool, int64_t, double, std::shared_ptr<const std::string>,
               std::shared_ptr<const List>, std::shared_ptr<Entries>, const Node*,
               std::shared_ptr<const LongInteger>>
      data_;
  int64_t weight_ = 32;
  int depth_ = 0;
  Variant variant_ = Variant::kPlain;
};

// A dictionary's key is a string or an integer, and Entries store either as a string. `stored_key`
// throws InputError for any other value.
std::string stored_key(const Value& key);
Value key_value(const std::string& stored);

// Replaces the key's value, or adds it at the end.
void put(Entries& entries, const std::string& key, Value value);

// Throws InputError if `bytes` exceeds kLargestValue.
void check_size(size_t bytes);

}  // namespace zerotrain::jinja
