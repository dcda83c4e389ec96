#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "core/error.h"
#include "text/jinja/strings.h"

namespace zerotrain::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_in_name(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Token> run() && {
    while (!rest_.empty()) {
      read_text();
      if (rest_.empty()) break;
      const char opener = take(2)[1];
      if (!skip("-")) skip("+");
      opener == '#' ? skip_comment() : read_tag(opener == '%');
    }
    add(Token::Kind::kEnd, "");
    return std::move(tokens_);
  }

 private:
  [[noreturn]] void fail(std::string_view problem) const {
    throw InputError("line {}: {}", line_, problem);
  }
  void add(Token::Kind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    return taken;
  }

  bool skip(std::string_view word) { return rest_.starts_with(word) && !take(word.size()).empty(); }
  void skip_white_space() { take(rest_.size() - strip_left(rest_).size()); }

  size_t run_of(bool (*belongs)(char), size_t from) const {
    while (from < rest_.size() && belongs(rest_[from])) ++from;
    return from;
  }

  void read_text() {
    size_t end = rest_.find('{');
    while (end != kNowhere &&
           (end + 1 == rest_.size() || std::string_view("{%#").find(rest_[end + 1]) == kNowhere))
      end = rest_.find('{', end + 1);
    const bool began_line = at_line_start_;
    std::string_view text = take(end);
    const std::string_view tag = rest_.substr(0, 3);
    if (tag.ends_with('-')) {
      text = strip_right(text);
    } else if (tag.size() > 1 && tag[1] != '{' && !tag.ends_with('+')) {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || began_line) && strip_left(text.substr(last_line)).empty())
        text = text.substr(0, last_line);
    }
    if (!text.empty()) add(Token::Kind::kText, text);
  }

  void after_tag(char marker, bool is_block) {
    if (marker == '-') skip_white_space();
    if (marker != '-' && marker != '+' && is_block) skip("\n");
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == kNowhere) fail("a comment is not closed");
    const char marker = end > 0 ? rest_[end - 1] : ' ';
    take(end + 2);
    after_tag(marker, /*is_block=*/true);
  }

  void read_tag(bool is_block) {
    const std::string_view closer = is_block ? "%}" : "}}";
    add(Token::Kind::kSymbol, is_block ? "{%" : "{{");
    for (int braces = 0;;) {
      skip_white_space();
      if (rest_.empty()) fail(formatted("{} is missing", closer));
      const char first = rest_[0];
      const size_t marked = first == '-' || first == '+' ? 1 : 0;
      if (braces == 0 && rest_.substr(marked).starts_with(closer)) {
        add(Token::Kind::kSymbol, take(marked + 2).substr(marked));
        return after_tag(first, is_block);
      }
      braces += (first == '{' ? 1 : 0) - (first == '}' ? 1 : 0);
      read_token(first);
    }
  }

  void read_token(char first) {
    if (first == '"' || first == '\'') return read_string();
    if (is_digit(first)) {
      size_t end = run_of(is_digit, 0);
      // In `pairs.0.1`, 0 and 1 are indices and not one float.
      if (tokens_.back().text != "." && rest_.substr(end).starts_with('.') &&
          run_of(is_digit, end + 1) > end + 1)
        end = run_of(is_digit, end + 1);
      return add(Token::Kind::kNumber, take(end));
    }
    if (is_in_name(first)) return add(Token::Kind::kName, take(run_of(is_in_name, 0)));
    for (const std::string_view symbol : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (skip(symbol)) return add(Token::Kind::kSymbol, symbol);
    }
    if (std::string_view("+-*/%~<>=()[]{}.,:|").find(first) == kNowhere)
      fail(formatted("the byte 0x{:02X} has no meaning in a tag",
                     static_cast<unsigned char>(first)));
    add(Token::Kind::kSymbol, take(1));
  }

  void read_string() {
    const std::string_view quote = take(1);
    std::string text;
    while (!skip(quote)) {
      if (rest_.empty()) fail("a string is not closed");
      text += skip("\\") ? read_escape() : std::string(take(1));
    }
    add(Token::Kind::kString, text);
  }

  std::string read_escape() {
    const std::string_view letter = take(1);
    if (letter == "\n" || letter.empty()) return "";
    if (const size_t known = std::string_view("nrtabfv\\'\"").find(letter); known != kNowhere)
      return {"\n\r\t\a\b\f\v\\'\""[known]};
    const size_t width = std::string_view("xuU").find(letter);
    if (width == kNowhere) return formatted("\\{}", letter);
    const std::string_view digits = take(size_t{2} << width);
    uint32_t code = 0;
    if (digits.empty() ||
        std::from_chars(digits.data(), digits.data() + digits.size(), code, 16).ptr !=
            digits.data() + digits.size())
      fail("an escape needs hexadecimal digits");
    return character_for(code);
  }

  std::string_view rest_;
  int line_ = 1;
  bool at_line_start_ = true;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokens_of(std::string_view source) {
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).run();
}

}  // namespace zerotrain::jinja
