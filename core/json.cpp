#include "core/json.h"

#include <algorithm>
#include <set>

namespace zerotrain {
namespace {

// Copying and printing a value recurse, so unbounded nesting would overflow the stack.
constexpr int kMaxDepth = 64;

// Rewrites what people type into strict JSON, and refuses deep nesting. Every byte keeps its
// place, so the parser's positions still hold.
class Scanner {
 public:
  Scanner(std::string_view text, const JsonSource& source) : text_(text), source_(source) {}

  std::string strict_text() && {
    for (size_t at = 0; at < text_.size(); ++at) {
      if (source_.hand_written && blank_comment(at)) continue;
      const char letter = text_[at];
      if (std::isspace(static_cast<unsigned char>(letter)) != 0) continue;
      if (letter == '$' && source_.hand_written)
        throw error_at(text_, source_, at,
                       "this is a template's placeholder. Put a value in its place");
      if (letter == '"') at = string_end(at);
      if (letter == '{' || letter == '[') open(at);
      if (letter == '}' || letter == ']') close();
      if (letter == ':' && source_.hand_written) add_key();
      last_token_ = at;
    }
    return std::move(text_);
  }

  static InputError error_at(std::string_view text, const JsonSource& source, size_t at,
                             std::string_view problem) {
    const std::string_view before = text.substr(0, at);
    return InputError("{}, line {}, column {}: {}", source.name,
                      source.first_line + std::ranges::count(before, '\n'),
                      before.size() - before.rfind('\n'), problem);
  }

 private:
  size_t string_end(size_t at) {
    last_string_ = at;
    for (++at; at < text_.size() && text_[at] != '"'; ++at) {
      if (text_[at] == '\\') ++at;
    }
    return std::min(at, text_.size() - 1);
  }

  bool blank_comment(size_t at) {
    const std::string_view rest = std::string_view(text_).substr(at);
    size_t length = 0;
    if (rest.starts_with("//") || rest.starts_with('#')) {
      length = std::min(rest.find('\n'), rest.size());
    } else if (rest.starts_with("/*") && rest.find("*/", 2) != std::string_view::npos) {
      length = rest.find("*/", 2) + 2;
    }
    for (size_t i = at; i < at + length; ++i) {
      if (text_[i] != '\n') text_[i] = ' ';
    }
    return length > 0;
  }

  void open(size_t at) {
    if (keys_.size() == kMaxDepth) {
      throw error_at(text_, source_, at, formatted("nested more than {} deep", kMaxDepth));
    }
    keys_.emplace_back();
  }

  void close() {
    if (source_.hand_written && text_[last_token_] == ',') text_[last_token_] = ' ';
    if (!keys_.empty()) keys_.pop_back();
  }

  void add_key() {
    if (keys_.empty() || text_[last_token_] != '"') return;
    const std::string key = text_.substr(last_string_, last_token_ + 1 - last_string_);
    if (!keys_.back().insert(key).second) {
      throw error_at(text_, source_, last_string_, formatted("{} is given twice; keep one", key));
    }
  }

  std::string text_;
  const JsonSource& source_;
  std::vector<std::set<std::string>> keys_;  // the keys seen within each open bracket
  size_t last_token_ = 0;
  size_t last_string_ = 0;
};

// The library's message without its error code and its own position.
std::string_view reason_of(const Json::exception& error) {
  const std::string_view message = error.what();
  const size_t dash = message.find(" - ");
  return message.substr(dash == std::string_view::npos ? message.find("] ") + 2 : dash + 3, 200);
}

}  // namespace

Json parse_json(std::string_view text, const JsonSource& source) {
  try {
    return Json::parse(Scanner(text, source).strict_text());
  } catch (const Json::parse_error& error) {
    throw Scanner::error_at(text, source, error.byte - 1,
                            formatted("not valid JSON: {}", reason_of(error)));
  } catch (const Json::exception& error) {
    throw Scanner::error_at(text, source, 0, formatted("not valid JSON: {}", reason_of(error)));
  }
}

Json read_json_object(const Path& path, bool hand_written) {
  Json value =
      parse_json(read_text_file(path, hand_written ? kLargestHandWrittenFile : kLargestTextFile),
                 {.name = path.string(), .hand_written = hand_written});
  if (!value.is_object()) {
    throw InputError("{} must hold a JSON object, not {}", path.string(), excerpt(value));
  }
  return value;
}

std::string as_typed(const Json& value) {
  return value.is_string() ? value.get<std::string>() : excerpt(value);
}

Json leaves_of(const Json& object) {
  Json leaves = Json::object();
  for (const auto& [name, value] : object.items()) {
    if (!value.is_object()) {
      leaves[name] = value;
      continue;
    }
    const Json inner = leaves_of(value);
    for (const auto& [path, leaf] : inner.items()) leaves[formatted("{}.{}", name, path)] = leaf;
  }
  return leaves;
}

std::string as_valid_utf8(std::string_view text) { return Json::parse(indented(text)); }

std::string indented(const Json& value) {
  return value.dump(2, ' ', false, Json::error_handler_t::replace);
}

std::string excerpt(const Json& value) {
  constexpr size_t kLongest = 80;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

}  // namespace zerotrain
