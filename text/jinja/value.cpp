#include "text/jinja/value.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "text/jinja/strings.h"

namespace zerotrain::jinja {
namespace {

// A namespace counts as this deep and takes only what is shallower, so it can never hold itself.
constexpr int kNamespaceDepth = 100;
constexpr int kDeepestValue = 2 * kNamespaceDepth;

// This byte precedes the digits of an integer key. No UTF-8 text contains it.
constexpr char kIntegerKey = '\xFF';

// Builds a Value from the JSON parser's events, since the parser's own tree rounds long integers.
class ValueBuilder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  Value result() const { return open_.front().items.at(0); }

  bool null() override { return add(nullptr); }
  bool boolean(bool flag) override { return add(flag); }
  bool number_integer(int64_t number) override { return add(number); }
  bool number_unsigned(uint64_t number) override {
    return number > INT64_MAX ? add(LongInteger{std::to_string(number)})
                              : add(static_cast<int64_t>(number));
  }
  bool number_float(double number, const std::string& text) override {
    return text.find_first_of(".eE") == std::string::npos ? add(LongInteger{text}) : add(number);
  }
  bool string(std::string& text) override { return add(std::move(text)); }
  bool binary(binary_t& /*bytes*/) override { return false; }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_array() override { return add(close().items); }
  bool start_object(size_t /*size*/) override { return open(); }
  bool key(std::string& name) override {
    open_.back().keys.push_back(std::move(name));
    return true;
  }
  bool end_object() override {
    Container object = close();
    Entries entries;
    for (size_t i = 0; i < object.keys.size(); ++i)
      put(entries, object.keys[i], std::move(object.items[i]));
    return add(std::move(entries));
  }
  bool parse_error(size_t /*at*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    throw InputError("{}", error.what());
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    List items;
  };

  bool add(Value value) {
    open_.back().items.push_back(std::move(value));
    return true;
  }
  bool open() {
    open_.emplace_back();
    return true;
  }
  Container close() {
    Container last = std::move(open_.back());
    open_.pop_back();
    return last;
  }

  std::vector<Container> open_{1};
};

}  // namespace

void check_size(size_t bytes) {
  if (bytes > kLargestValue)
    throw InputError("a value has grown past {}", human_bytes(kLargestValue));
}

std::string stored_key(const Value& key) {
  if (key.string() != nullptr) return *key.string();
  if (const std::optional<int64_t> number = key.integer())
    return kIntegerKey + std::to_string(*number);
  throw InputError("a key must be a string or an integer, not {}", key.description());
}

Value key_value(const std::string& stored) {
  if (!stored.starts_with(kIntegerKey)) return stored;
  return int64_t{std::strtoll(stored.c_str() + 1, nullptr, 10)};
}

void put(Entries& entries, const std::string& key, Value value) {
  const auto found = std::ranges::find(entries, key, &Entries::value_type::first);
  (found != entries.end() ? *found : entries.emplace_back(key, Value())).second = std::move(value);
}

Value::Value(std::string text) {
  weight_ += std::ssize(text);
  check_size(weight_);
  data_ = std::make_shared<const std::string>(std::move(text));
}

Value::Value(LongInteger number) {
  weight_ += std::ssize(number.digits);
  data_ = std::make_shared<const LongInteger>(std::move(number));
}

Value::Value(List items) {
  for (const Value& item : items) include(item);
  data_ = std::make_shared<const List>(std::move(items));
}

Value::Value(Entries entries) {
  for (const auto& [key, value] : entries) {
    weight_ += std::ssize(key);
    include(value);
  }
  data_ = std::make_shared<Entries>(std::move(entries));
}

void Value::include(const Value& part) {
  check_size(weight_ += part.weight_);
  depth_ = std::max(depth_, part.depth_ + 1);
  if (depth_ > kDeepestValue)
    throw InputError("a value is nested more than {} deep", kDeepestValue);
}

Value Value::tuple(List items) {
  Value value(std::move(items));
  value.variant_ = Variant::kTuple;
  return value;
}

Value Value::markup(std::string text) {
  Value value(std::move(text));
  value.variant_ = Variant::kMarkup;
  return value;
}

Value Value::new_namespace(const Entries& entries) {
  Value value{Entries()};
  value.variant_ = Variant::kNamespace;
  value.depth_ = kNamespaceDepth;
  for (const auto& [key, initial] : entries) value.assign(key, initial);
  return value;
}

Value Value::macro(const Node& definition) {
  Value value;
  value.data_ = &definition;
  return value;
}

Value Value::from_json(std::string_view text) {
  ValueBuilder builder;
  nlohmann::json::sax_parse(text, &builder);
  return builder.result();
}

std::optional<int64_t> Value::integer() const {
  if (const auto* flag = std::get_if<bool>(&data_)) return *flag ? 1 : 0;
  const auto* whole = std::get_if<int64_t>(&data_);
  return whole != nullptr ? std::optional(*whole) : std::nullopt;
}

std::optional<double> Value::number() const {
  if (const auto* real = std::get_if<double>(&data_)) return *real;
  if (long_integer() != nullptr) return std::strtod(long_integer()->digits.c_str(), nullptr);
  return integer();
}

const Node* Value::macro() const {
  const auto* definition = std::get_if<const Node*>(&data_);
  return definition != nullptr ? *definition : nullptr;
}

Value Value::find(std::string_view key) const {
  if (const Entries* all = entries()) {
    for (const auto& [name, value] : *all) {
      if (name == key) return value;
    }
  }
  return Undefined{std::string(key.substr(0, 100))};
}

void Value::assign(const std::string& key, const Value& value) const {
  if (!is_namespace())
    throw InputError("only a namespace's attributes can be set, not those of {}", description());
  if (value.depth_ >= kNamespaceDepth)
    throw InputError("a namespace cannot hold a namespace, or a value nested as deep");
  put(*shared<Entries>(), key, value);
}

bool Value::truthy() const {
  if (number()) return *number() != 0;
  if (string() != nullptr) return !string()->empty();
  if (list() != nullptr) return !list()->empty();
  if (entries() != nullptr) return is_namespace() || !entries()->empty();
  return macro() != nullptr;
}

List Value::items() const {
  if (list() != nullptr) return *list();
  List all;
  if (string() != nullptr) {
    check_size(string()->size() * 8);
    for (const std::string_view character : characters_of(*string()))
      all.emplace_back(std::string(character));
  } else if (entries() != nullptr && !is_namespace()) {
    for (const auto& [key, value] : *entries()) all.push_back(key_value(key));
  } else if (defined()) {
    throw InputError("{} has no items", description());
  }
  return all;
}

bool Value::operator==(const Value& other) const {
  if (integer() && other.integer()) return integer() == other.integer();
  if (number() && other.number()) return number() == other.number();
  if (string() != nullptr && other.string() != nullptr) return *string() == *other.string();
  if (data_.index() != other.data_.index() || variant_ != other.variant_) return false;
  if (list() != nullptr) return *list() == *other.list();
  if (is_namespace()) return entries() == other.entries();
  if (entries() == nullptr) return macro() == other.macro();
  return entries()->size() == other.entries()->size() &&
         std::ranges::all_of(*entries(), [&](const auto& entry) {
           return other.find(entry.first) == entry.second;
         });
}

std::string Value::description() const {
  if (const auto* undefined = std::get_if<Undefined>(&data_))
    return formatted("the undefined \"{}\"", undefined->name);
  if (is_namespace()) return "a namespace";
  constexpr std::array kNames = {"",         "none",   "a boolean",    "an integer", "a float",
                                 "a string", "a list", "a dictionary", "a macro",    "an integer"};
  return kNames.at(data_.index());
}

}  // namespace zerotrain::jinja
