#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace zerotrain::jinja {
namespace {

[[noreturn]] void unsupported(std::string_view symbol, const Value& left, const Value& right) {
  throw InputError("\"{}\" does not take {} and {}", symbol, left.description(),
                   right.description());
}

std::string as_markup(const Value& text) {
  if (text.is_markup()) return *text.string();
  std::string escaped;
  for (const char c : *text.string()) {
    switch (c) {
      case '&':
        escaped += "&amp;";
        break;
      case '<':
        escaped += "&lt;";
        break;
      case '>':
        escaped += "&gt;";
        break;
      case '\'':
        escaped += "&#39;";
        break;
      case '"':
        escaped += "&#34;";
        break;
      default:
        escaped += c;
    }
  }
  return escaped;
}

Value on_numbers(std::string_view symbol, const Value& left, const Value& right) {
  const double a = *left.number();
  const double b = *right.number();
  if (b == 0 && (symbol == "/" || symbol == "//" || symbol == "%"))
    throw InputError("division by zero");
  const double result = symbol == "+"    ? a + b
                        : symbol == "-"  ? a - b
                        : symbol == "*"  ? a * b
                        : symbol == "/"  ? a / b
                        : symbol == "//" ? std::floor(a / b)
                        : symbol == "%"  ? a - b * std::floor(a / b)
                                         : std::pow(a, b);
  if (!left.integer() || !right.integer() || symbol == "/" || (symbol == "**" && b < 0))
    return result;
  // A double holds every integer only up to 2^53.
  if (!(std::max({std::abs(a), std::abs(b), std::abs(result)}) < 0x1p53))
    throw InputError("an integer has grown past 2^53");
  return static_cast<int64_t>(result);
}

Value repeated(const Value& sequence, int64_t times) {
  if (!sequence.truthy() || times < 0) times = 0;
  const int64_t each =
      sequence.string() != nullptr ? std::ssize(*sequence.string()) : sequence.weight();
  check_size(std::min(times, kLargestValue + 1) * each);
  std::string text;
  List items;
  for (int64_t i = 0; i < times; ++i) {
    if (sequence.string() != nullptr) {
      text += *sequence.string();
    } else {
      items.insert(items.end(), sequence.list()->begin(), sequence.list()->end());
    }
  }
  return sequence.string() != nullptr ? Value(std::move(text)) : Value(std::move(items));
}

bool is_sequence(const Value& value) {
  return value.string() != nullptr || value.list() != nullptr;
}

bool contains(const Value& container, const Value& item) {
  if (container.string() != nullptr)
    return container.string()->find(as_string(item)) != std::string::npos;
  return std::ranges::count(container.items(), item) > 0;
}

bool is_less(const Value& left, const Value& right) {
  if (left.number() && right.number()) return *left.number() < *right.number();
  if (left.string() != nullptr && right.string() != nullptr)
    return *left.string() < *right.string();
  if (left.list() == nullptr || right.list() == nullptr) unsupported("<", left, right);
  const auto [a, b] = std::ranges::mismatch(*left.list(), *right.list());
  return b != right.list()->end() && (a == left.list()->end() || is_less(*a, *b));
}

}  // namespace

int64_t as_integer(const Value& value) {
  if (!value.integer()) throw InputError("expected an integer, but found {}", value.description());
  return *value.integer();
}

const std::string& as_string(const Value& value) {
  if (value.string() == nullptr)
    throw InputError("expected a string, but found {}", value.description());
  return *value.string();
}

Value calculate(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "~") return to_text(left) + to_text(right);
  if (left.number() && right.number()) return on_numbers(symbol, left, right);
  if (symbol == "+" && left.string() != nullptr && right.string() != nullptr) {
    if (left.is_markup() || right.is_markup())
      return Value::markup(as_markup(left) + as_markup(right));
    return *left.string() + *right.string();
  }
  if (symbol == "+" && left.list() != nullptr && right.list() != nullptr) {
    List items = *left.list();
    items.insert(items.end(), right.list()->begin(), right.list()->end());
    return left.is_tuple() ? Value::tuple(std::move(items)) : Value(std::move(items));
  }
  if (symbol == "*" && is_sequence(left) && right.integer())
    return repeated(left, *right.integer());
  if (symbol == "*" && is_sequence(right) && left.integer())
    return repeated(right, *left.integer());
  unsupported(symbol, left, right);
}

bool compare(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==" || symbol == "!=") return (left == right) == (symbol == "==");
  if (symbol.ends_with("in")) return contains(right, left) == (symbol == "in");
  return (symbol.starts_with('<') ? is_less(left, right) : is_less(right, left)) ||
         (symbol.ends_with('=') && left == right);
}

Value item_of(const Value& container, const Value& key) {
  if (!container.defined())
    throw InputError("{} has no {}", container.description(), to_text(key).substr(0, 40));
  if (key.string() != nullptr) return container.find(*key.string());
  if (key.integer() && container.entries() != nullptr) {
    const Value found = container.find(stored_key(key));
    return found.defined() ? found : Undefined{formatted("item {}", *key.integer())};
  }
  if (!key.integer() || !is_sequence(container)) return Undefined{"item"};
  const auto pick = [&](const auto& items, const auto& as_value) {
    const int64_t index = *key.integer() + (*key.integer() < 0 ? std::ssize(items) : 0);
    return index >= 0 && index < std::ssize(items)
               ? as_value(items[index])
               : Value(Undefined{formatted("item {}", *key.integer())});
  };
  if (container.list() != nullptr)
    return pick(*container.list(), [](const Value& item) { return item; });
  return pick(characters_of(*container.string()),
              [](std::string_view item) { return Value(std::string(item)); });
}

Value slice_of(const Value& container, const Value& start, const Value& stop, const Value& step) {
  if (!is_sequence(container)) throw InputError("{} cannot be sliced", container.description());
  const bool is_text = container.string() != nullptr;
  const std::vector<std::string_view> characters =
      characters_of(is_text ? *container.string() : std::string_view());
  const int64_t size = is_text ? std::ssize(characters) : std::ssize(*container.list());
  const int64_t stride =
      step.is_none() ? 1 : std::clamp(as_integer(step), -kLargestValue, kLargestValue);
  if (stride == 0) throw InputError("a slice's step cannot be 0");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto bound = [&](const Value& given, bool at_front) {
    if (given.is_none()) return at_front ? lowest : lowest + size;
    return std::clamp(as_integer(given) + (as_integer(given) < 0 ? size : 0), lowest,
                      lowest + size);
  };
  std::string text;
  List items;
  for (int64_t i = bound(start, stride > 0), end = bound(stop, stride < 0);
       stride > 0 ? i < end : i > end; i += stride) {
    if (is_text) {
      text += characters[i];
    } else {
      items.push_back((*container.list())[i]);
    }
  }
  if (is_text) return text;
  return container.is_tuple() ? Value::tuple(std::move(items)) : Value(std::move(items));
}

}  // namespace zerotrain::jinja
