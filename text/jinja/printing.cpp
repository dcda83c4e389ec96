#include "text/jinja/printing.h"

#include <nlohmann/json.hpp>

namespace zerotrain::jinja {
namespace {

std::string number_text(const Value& value) {
  if (value.integer()) return std::to_string(*value.integer());
  if (value.long_integer() != nullptr) return value.long_integer()->digits;
  const std::string text = formatted("{}", *value.number());
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string quoted(const std::string& text) {
  const char quote =
      text.find('\'') != std::string::npos && text.find('"') == std::string::npos ? '"' : '\'';
  std::string result(1, quote);
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    if (letter == quote || letter == '\\') {
      result += {'\\', letter};
    } else if (const size_t known = std::string_view("\n\r\t").find(letter);
               known != std::string_view::npos) {
      result += {'\\', "nrt"[known]};
    } else {
      result += byte < 0x20 || byte == 0x7F ? formatted("\\x{:02x}", byte) : std::string(1, letter);
    }
  }
  return result + quote;
}

std::string representation(const Value& value) {
  if (value.string() != nullptr) return quoted(*value.string());
  if (value.is_none()) return "None";
  if (value.is_boolean()) return value.truthy() ? "True" : "False";
  if (value.number()) return number_text(value);
  std::vector<std::string> parts;
  if (value.list() != nullptr) {
    for (const Value& item : *value.list()) parts.push_back(representation(item));
    if (!value.is_tuple()) return formatted("[{}]", join(parts));
    return formatted("({}{})", join(parts), parts.size() == 1 ? "," : "");
  }
  if (value.entries() == nullptr || value.is_namespace())
    throw InputError("{} cannot be printed", value.description());
  for (const auto& [key, item] : *value.entries())
    parts.push_back(formatted("{}: {}", representation(key_value(key)), representation(item)));
  return formatted("{{{}}}", join(parts));
}

void append_json(std::string& text, const Value& value, const JsonStyle& style, int64_t depth) {
  const auto append_string = [&](const std::string& string) {
    text += nlohmann::json(string).dump(-1, ' ', style.ensure_ascii,
                                        nlohmann::json::error_handler_t::replace);
  };
  const auto new_line = [&](int64_t level) {
    if (style.indent) text.append("\n").append(level * *style.indent, ' ');
  };
  check_size(text.size());
  if (value.string() != nullptr) return append_string(*value.string());
  if (value.is_none() || value.number()) {
    text += value.is_none()      ? "null"
            : value.is_boolean() ? lowercase(representation(value))
                                 : number_text(value);
    return;
  }
  const bool is_list = value.list() != nullptr;
  if (!is_list && (value.entries() == nullptr || value.is_namespace()))
    throw InputError("{} cannot be written as JSON", value.description());
  Entries entries = is_list ? Entries() : *value.entries();
  if (style.sort_keys) {
    std::ranges::sort(entries, {}, [](const auto& entry) {
      return std::pair(key_value(entry.first).integer(), entry.first);
    });
  }
  const size_t count = is_list ? value.list()->size() : entries.size();
  text += is_list ? '[' : '{';
  for (size_t i = 0; i < count; ++i) {
    if (i > 0) text += style.item_separator;
    new_line(depth + 1);
    if (!is_list) {
      append_string(to_text(key_value(entries[i].first)));
      text += style.key_separator;
    }
    append_json(text, is_list ? (*value.list())[i] : entries[i].second, style, depth + 1);
  }
  if (count > 0) new_line(depth);
  text += is_list ? ']' : '}';
}

}  // namespace

std::string to_text(const Value& value) {
  if (value.string() != nullptr) return *value.string();
  return value.defined() ? representation(value) : "";
}

std::string to_json(const Value& value, const JsonStyle& style) {
  std::string text;
  append_json(text, value, style, 0);
  return text;
}

}  // namespace zerotrain::jinja
