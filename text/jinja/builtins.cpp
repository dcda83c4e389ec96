#include "text/jinja/builtins.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>
#include <map>

#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace zerotrain::jinja {
namespace {

using Subject = const Value&;
using Given = const Arguments&;
using Builtin = Value (*)(Subject, Given);
using Table = std::map<std::string, Builtin, std::less<>>;

Builtin look_up(const Table& table, const std::string& name, std::string_view kind) {
  const auto found = table.find(name);
  if (found == table.end()) throw InputError("zerotrain does not implement the {} {}", kind, name);
  return found->second;
}

// The view lives as long as the arguments do.
std::optional<std::string_view> optional_string(const Value& value) {
  if (!value.defined() || value.is_none()) return std::nullopt;
  return as_string(value);
}

bool is_mapping(Subject value) { return value.entries() != nullptr && !value.is_namespace(); }

Value pairs_of(Subject mapping, Given /*none*/) {
  if (!mapping.defined()) return List();
  if (!is_mapping(mapping))
    throw InputError("expected a dictionary, but found {}", mapping.description());
  List pairs;
  for (const auto& [key, value] : *mapping.entries())
    pairs.push_back(Value::tuple({key_value(key), value}));
  return pairs;
}

// "a.b" is item b of item a.
Value attribute_of(Value item, const Value& path) {
  if (path.string() == nullptr) return path.integer() ? item_of(item, path) : item;
  for (const std::string_view key : split(*path.string(), "."))
    item = item_of(item, std::string(key));
  return item;
}

Value joined(const List& items, std::string_view separator, const Value& attribute = {}) {
  std::string text;
  for (const Value& item : items) {
    if (&item != items.data()) text += separator;
    check_size((text += to_text(attribute_of(item, attribute))).size());
  }
  return text;
}

Value split_text(const std::string& text, std::optional<std::string_view> separator,
                 int64_t limit) {
  List parts;
  int64_t weight = 0;
  for (const std::string_view part : split(text, separator, limit))
    check_size(weight += parts.emplace_back(std::string(part)).weight());
  return parts;
}

Value replaced(Subject text, Given given) {
  return joined(*split_text(to_text(text), to_text(given.get(0)),
                            as_integer(given.get(2, "count", int64_t{-1})))
                     .list(),
                to_text(given.get(1)));
}

template <LetterCase Case>
Value cased(Subject text, Given /*none*/) {
  return in_case(to_text(text), Case);
}

template <bool Left, bool Right>
Value stripped(Subject subject, Given given) {
  const std::string whole = to_text(subject);
  const std::optional<std::string_view> characters = optional_string(given.get(0, "chars"));
  const std::string_view text = Left ? strip_left(whole, characters) : whole;
  return std::string(Right ? strip_right(text, characters) : text);
}

template <bool AtStart>
Value has_affix(Subject subject, Given given) {
  const std::string& text = as_string(subject);
  return std::ranges::any_of(
      given.get(0).is_tuple() ? given.get(0).items() : List{given.get(0)}, [&](const Value& affix) {
        return AtStart ? text.starts_with(as_string(affix)) : text.ends_with(as_string(affix));
      });
}

Value length_of(Subject value, Given /*none*/) {
  return value.string() != nullptr ? std::ssize(characters_of(*value.string()))
                                   : std::ssize(value.items());
}

Value or_default(Subject value, Given given) {
  const bool absent = given.get(1, "boolean").truthy() ? !value.truthy() : !value.defined();
  return absent ? given.get(0, "default_value", "") : value;
}

Value as_json(Subject value, Given given) {
  JsonStyle style{.sort_keys = given.get(3, "sort_keys").truthy(),
                  .ensure_ascii = given.get(0, "ensure_ascii").truthy()};
  if (const std::optional<int64_t> indent = given.get(1, "indent").integer()) {
    style.indent = std::clamp<int64_t>(*indent, 0, 100);
    style.item_separator = ",";
  }
  if (const Value separators = given.get(2, "separators"); separators.truthy()) {
    style.item_separator = as_string(item_of(separators, int64_t{0}));
    style.key_separator = as_string(item_of(separators, int64_t{1}));
  }
  return to_json(value, style);
}

std::optional<double> number_in(Subject value) {
  if (value.string() == nullptr) return value.number();
  const std::string text(strip_right(*value.string()));
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  return !text.empty() && *end == '\0' ? std::optional(number) : std::nullopt;
}

// Returns the arguments after the first `count`, for the test or filter that those first ones name.
Arguments after(Given given, size_t count) {
  return {List(given.positional.begin() +
                   static_cast<ptrdiff_t>(std::min(count, given.positional.size())),
               given.positional.end()),
          given.named};
}

template <bool Keep, bool ByAttribute>
Value selected(Subject items, Given given) {
  constexpr size_t kTestPlace = ByAttribute ? 1 : 0;
  const Value test = given.get(kTestPlace);
  List kept;
  for (const Value& item : items.truthy() ? items.items() : List()) {
    const Value tested = ByAttribute ? attribute_of(item, given.get(0)) : item;
    if ((test.defined() ? apply_test(as_string(test), tested, after(given, kTestPlace + 1))
                        : tested.truthy()) == Keep)
      kept.push_back(item);
  }
  return kept;
}

Value mapped(Subject items, Given given) {
  List results = items.truthy() ? items.items() : List();
  int64_t weight = 0;
  for (Value& item : results) {
    if (given.positional.empty()) {
      item = attribute_of(item, given.get(0, "attribute"));
      if (!item.defined()) item = given.get(1, "default");
    } else {
      item = apply_filter(as_string(given.get(0)), item, after(given, 1));
    }
    check_size(weight += item.weight());
  }
  return results;
}

Value sorted(List items, const Value& attribute, bool case_sensitive, bool reverse) {
  std::ranges::stable_sort(
      items, [&](const Value& a, const Value& b) { return compare(reverse ? ">" : "<", a, b); },
      [&](const Value& item) {
        const Value key = attribute_of(item, attribute);
        return key.string() != nullptr && !case_sensitive
                   ? Value(in_case(*key.string(), LetterCase::kLower))
                   : key;
      });
  return items;
}

Value indented(Subject text, Given given) {
  const Value width = given.get(0, "width", int64_t{4});
  const std::string indent = to_text(width.integer() ? calculate("*", " ", width) : width);
  std::string result;
  bool first = true;
  const std::string whole = to_text(text);
  for (const std::string_view line : split(whole, "\n")) {
    const bool indents =
        first ? given.get(1, "first").truthy() : !line.empty() || given.get(2, "blank").truthy();
    check_size(
        (result += formatted("{}{}{}", first ? "" : "\n", indents ? indent : "", line)).size());
    first = false;
  }
  return result;
}

Value range_of(Subject /*none*/, Given given) {
  constexpr int64_t kLongest = 100'000;  // as in Jinja's sandbox
  const bool from_zero = given.positional.size() < 2;
  const Value stop = given.get(from_zero ? 0 : 1);
  const Value step = given.get(2, "", int64_t{1});
  List numbers;
  for (Value i = from_zero ? int64_t{0} : as_integer(given.get(0));
       compare(as_integer(step) > 0 ? "<" : ">", i, stop); i = calculate("+", i, step)) {
    if (std::ssize(numbers) == kLongest)
      throw InputError("a range has more than {} numbers", kLongest);
    numbers.push_back(i);
  }
  return numbers;
}

Value time_text(Subject seconds, Given given) {
  const std::time_t now = seconds.integer().value_or(0);
  std::tm local{};
  std::array<char, 256> text{};
  return std::string(text.data(),
                     std::strftime(text.data(), text.size(), as_string(given.get(0)).c_str(),
                                   gmtime_r(&now, &local)));
}

// These functions are passed the current time as their subject.
const Table kFunctions = {
    {"range", range_of},
    {"namespace", [](Subject, Given given) { return Value::new_namespace(given.named); }},
    {"dict", [](Subject, Given given) -> Value { return given.named; }},
    {"strftime_now", time_text},
    {"raise_exception",
     [](Subject, Given given) -> Value {
       throw InputError("{}", to_text(given.get(0)).substr(0, 500));
     }},
};

const Table kStringMethods = {
    {"strip", stripped<true, true>},
    {"lstrip", stripped<true, false>},
    {"rstrip", stripped<false, true>},
    {"startswith", has_affix<true>},
    {"endswith", has_affix<false>},
    {"lower", cased<LetterCase::kLower>},
    {"upper", cased<LetterCase::kUpper>},
    {"capitalize", cased<LetterCase::kCapitalized>},
    {"title", cased<LetterCase::kTitle>},
    {"replace", replaced},
    {"split",
     [](Subject text, Given given) {
       return split_text(as_string(text), optional_string(given.get(0, "sep")),
                         as_integer(given.get(1, "maxsplit", int64_t{-1})));
     }},
    {"join",
     [](Subject text, Given given) { return joined(given.get(0).items(), as_string(text)); }},
};

const Table kDictionaryMethods = {
    {"items", pairs_of},
    {"keys", [](Subject mapping, Given) -> Value { return mapping.items(); }},
    {"values",
     [](Subject mapping, Given) {
       return mapped(pairs_of(mapping, {}), {.named = {{"attribute", int64_t{1}}}});
     }},
    {"get",
     [](Subject mapping, Given given) {
       const Value found = item_of(mapping, given.get(0));
       return found.defined() ? found : given.get(1, "", nullptr);
     }},
};

const Table kFilters = {
    {"trim", stripped<true, true>},
    {"lower", cased<LetterCase::kLower>},
    {"upper", cased<LetterCase::kUpper>},
    {"capitalize", cased<LetterCase::kCapitalized>},
    {"title", cased<LetterCase::kTitle>},
    {"replace", replaced},
    {"indent", indented},
    {"length", length_of},
    {"count", length_of},
    {"default", or_default},
    {"d", or_default},
    {"tojson", as_json},
    {"items", pairs_of},
    {"select", selected<true, false>},
    {"reject", selected<false, false>},
    {"selectattr", selected<true, true>},
    {"rejectattr", selected<false, true>},
    {"map", mapped},
    {"string", [](Subject value, Given) -> Value { return to_text(value); }},
    {"safe", [](Subject value, Given) { return Value::markup(to_text(value)); }},
    {"list", [](Subject value, Given) -> Value { return value.items(); }},
    {"first", [](Subject value, Given) { return item_of(value.items(), int64_t{0}); }},
    {"last", [](Subject value, Given) { return item_of(value.items(), int64_t{-1}); }},
    {"reverse",
     [](Subject value, Given) {
       return slice_of(value.string() != nullptr ? value : value.items(), nullptr, nullptr,
                       int64_t{-1});
     }},
    {"join",
     [](Subject value, Given given) {
       return joined(value.items(), to_text(given.get(0, "d")), given.get(1, "attribute"));
     }},
    {"sort",
     [](Subject value, Given given) {
       return sorted(value.items(), given.get(2, "attribute"),
                     given.get(1, "case_sensitive").truthy(), given.get(0, "reverse").truthy());
     }},
    {"dictsort",
     [](Subject value, Given given) {
       return sorted(pairs_of(value, {}).items(), int64_t{given.get(1, "by") == "value" ? 1 : 0},
                     given.get(0, "case_sensitive").truthy(), given.get(2, "reverse").truthy());
     }},
    {"float",
     [](Subject value, Given given) {
       return number_in(value) ? Value(*number_in(value)) : given.get(0, "default", 0.0);
     }},
    {"int",
     [](Subject value, Given given) {
       const std::optional<double> number = number_in(value);
       return number && std::abs(*number) < 0x1p63 ? Value(static_cast<int64_t>(*number))
                                                   : given.get(0, "default", int64_t{0});
     }},
};

bool has_items(Subject value) {
  return value.string() != nullptr || value.list() != nullptr || is_mapping(value) ||
         !value.defined();
}

const Table kTests = {
    {"defined", [](Subject value, Given) -> Value { return value.defined(); }},
    {"undefined", [](Subject value, Given) -> Value { return !value.defined(); }},
    {"none", [](Subject value, Given) -> Value { return value.is_none(); }},
    {"boolean", [](Subject value, Given) -> Value { return value.is_boolean(); }},
    {"true", [](Subject value, Given) -> Value { return value.is_boolean() && value.truthy(); }},
    {"false", [](Subject value, Given) -> Value { return value.is_boolean() && !value.truthy(); }},
    {"integer",
     [](Subject value, Given) -> Value { return value.integer() && !value.is_boolean(); }},
    {"float", [](Subject value, Given) -> Value { return value.number() && !value.integer(); }},
    {"number", [](Subject value, Given) -> Value { return value.number().has_value(); }},
    {"string", [](Subject value, Given) -> Value { return value.string() != nullptr; }},
    {"mapping", [](Subject value, Given) -> Value { return is_mapping(value); }},
    {"iterable", [](Subject value, Given) -> Value { return has_items(value); }},
    {"sequence", [](Subject value, Given) -> Value { return has_items(value); }},
    {"odd", [](Subject value, Given) -> Value { return as_integer(value) % 2 != 0; }},
    {"even", [](Subject value, Given) -> Value { return as_integer(value) % 2 == 0; }},
    {"divisibleby",
     [](Subject value, Given given) -> Value {
       return !calculate("%", value, given.get(0)).truthy();
     }},
};

const std::map<std::string, std::string_view> kComparingTests = {
    {"equalto", "=="}, {"eq", "=="}, {"==", "=="}, {"ne", "!="}, {"!=", "!="},
    {"lt", "<"},       {"<", "<"},   {"le", "<="}, {"<=", "<="}, {"gt", ">"},
    {">", ">"},        {"ge", ">="}, {">=", ">="}, {"in", "in"}};

}  // namespace

Value Arguments::get(size_t place, std::string_view name, const Value& fallback) const {
  if (place < positional.size()) return positional[place];
  const auto found = std::ranges::find(named, name, &Entries::value_type::first);
  return found != named.end() ? found->second : fallback;
}

bool is_function(std::string_view name) { return kFunctions.contains(name); }

Value call_function(const std::string& name, const Arguments& arguments, std::time_t now) {
  return look_up(kFunctions, name, "function")(int64_t{now}, arguments);
}

Value call_method(const std::string& name, const Value& subject, const Arguments& arguments) {
  if (subject.string() != nullptr)
    return look_up(kStringMethods, name, "string method")(subject, arguments);
  if (is_mapping(subject))
    return look_up(kDictionaryMethods, name, "dictionary method")(subject, arguments);
  throw InputError("{} has no method {}", subject.description(), name);
}

Value apply_filter(const std::string& name, const Value& subject, const Arguments& arguments) {
  return look_up(kFilters, name, "filter")(subject, arguments);
}

bool apply_test(const std::string& name, const Value& subject, const Arguments& arguments) {
  if (const auto symbol = kComparingTests.find(name); symbol != kComparingTests.end())
    return compare(symbol->second, subject, arguments.get(0));
  return look_up(kTests, name, "test")(subject, arguments).truthy();
}

}  // namespace zerotrain::jinja
