#include "data/records.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.h"
#include "data/unicode.h"

namespace zerotrain {
namespace {

using Sink = std::function<void(Record)>;

constexpr std::string_view kWhiteSpace = " \t\r\n";
constexpr size_t kLargestRecord = size_t{64} << 20;
constexpr size_t kPartOfText = size_t{1} << 18;
constexpr size_t kNone = std::string::npos;

// A window on a file's text that only moves on.
class Cursor {
 public:
  explicit Cursor(InputFile& file) : file_(file) {}

  int64_t line() const { return line_; }
  std::string_view rest() const { return std::string_view(text_).substr(at_); }

  // Makes `rest` longer, unless the file ends.
  bool extend() {
    if (rest().size() > kLargestRecord)
      reject(formatted("this record is larger than {}", human_bytes(kLargestRecord)));
    text_.erase(0, std::exchange(at_, 0));
    return file_.read_text(text_);
  }
  bool reaches(size_t index) {
    while (index >= rest().size() && extend()) {
    }
    return index < rest().size();
  }

  std::string take(size_t bytes) {
    std::string taken(rest().substr(0, bytes));
    at_ += taken.size();
    line_ += std::ranges::count(taken, '\n');
    return taken;
  }

  // False at the end of the file.
  bool skip_white_space() {
    while (reaches(0) && kWhiteSpace.find(rest()[0]) != kNone)
      take(rest().find_first_not_of(kWhiteSpace));
    return reaches(0);
  }

  [[noreturn]] void reject(std::string_view problem) const {
    throw InputError("{}, line {}: {}", file_.path().string(), line_, problem);
  }

 private:
  InputFile& file_;
  std::string text_;
  size_t at_ = 0;
  int64_t line_ = 1;
};

// Valid JSON has no carriage return inside a string, so one alone can end a line too.
void read_json_lines(Cursor& text, const Sink& sink) {
  while (text.skip_white_space()) {
    size_t end = 0;
    while (text.reaches(end) && text.rest()[end] != '\n' && text.rest()[end] != '\r') ++end;
    const int64_t line = text.line();
    sink({Record::Kind::kJson, text.take(end), line});
  }
}

// Up to the comma or bracket that follows the value.
size_t size_of_element(Cursor& text) {
  int64_t depth = 0;
  bool in_string = false;
  for (size_t at = 0; text.reaches(at); ++at) {
    const char letter = text.rest()[at];
    if (in_string && letter == '\n') return at;  // which the parser will report
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      if (letter == '\\') ++at;
    } else if (depth == 0 && (letter == ',' || letter == ']')) {
      return at;
    } else if (letter == '{' || letter == '[') {
      ++depth;
    } else if (letter == '}' || letter == ']') {
      --depth;
    }
  }
  text.reject("the file ends before the array is closed");
}

void read_json_array(Cursor& text, const Sink& sink) {
  do {
    text.take(1);
    if (text.skip_white_space() && text.rest()[0] == ']') break;
    const int64_t line = text.line();
    sink({Record::Kind::kJson, text.take(size_of_element(text)), line});
  } while (text.rest()[0] != ']');
  text.take(1);
  if (text.skip_white_space())
    text.reject("more follows the array. Keep one array, or one record on each line");
}

// Where no token crosses: at a line that starts with a letter, or else before a word's space.
std::optional<size_t> place_to_cut(std::string_view text) {
  const auto is_letter = [&](size_t at) {
    return std::isalpha(text[at] & 0xFF) != 0 || (text[at] & 0xFF) > 0xE3;
  };
  for (size_t at = text.size() - 1; at > 2; --at) {
    if (is_letter(at) && text[at - 1] == '\n' &&
        kWhiteSpace.find(text[at - (text[at - 2] == '\r' ? 3 : 2)]) == kNone)
      return at;
  }
  if (text.size() < 4 * kPartOfText) return std::nullopt;
  for (size_t at = text.size() - 2; at > 1; --at) {
    if (text[at] == ' ' && is_letter(at + 1) && kWhiteSpace.find(text[at - 1]) == kNone) return at;
  }
  return character_start(text, text.size() - 1 - (text[text.size() - 1] == '\n' ? 1 : 0));
}

void read_plain_text(Cursor& text, const Sink& sink) {
  for (bool first = true, last = false; !last; first = false) {
    std::optional<size_t> cut;
    for (size_t wanted = kPartOfText; !cut && text.reaches(wanted); wanted *= 2)
      cut = place_to_cut(text.rest().substr(0, wanted));
    last = !cut;
    const int64_t line = text.line();
    sink({Record::Kind::kText,
          replace_all(text.take(std::max<size_t>(cut.value_or(kNone), 1)), "\r\n", "\n"), line,
          first, last});
  }
}

// llm.c's header says how wide the ids are. Otherwise the vocabulary does, unless it is small and
// every second 16-bit value is 0.
size_t take_id_width(std::string& start, int64_t vocabulary) {
  constexpr size_t kHeaderBytes = 1024;
  int32_t magic = 0;
  if (start.size() >= kHeaderBytes) std::memcpy(&magic, start.data(), sizeof magic);
  if (magic == 20240520 || magic == 20240801) {
    start.erase(0, kHeaderBytes);
    return magic == 20240520 ? 2 : 4;
  }
  const auto all_fit = [&](size_t bytes, size_t width) {
    for (size_t at = 0; at < start.size(); ++at) {
      if (at % width >= bytes && start[at] != 0) return false;
    }
    return start.size() % width == 0;
  };
  if (all_fit(4, 8)) return 8;
  return vocabulary > 1 << 16 || all_fit(2, 4) ? 4 : 2;
}

void read_token_ids(InputFile& file, int64_t vocabulary, const Sink& sink) {
  std::string bytes;
  if (!file.read_bytes(bytes)) throw InputError("{} is empty", file.path().string());
  const size_t width = take_id_width(bytes, vocabulary);
  if (width == 8)
    throw InputError("{} seems to hold 64-bit ids. Save them as uint16 or uint32",
                     file.path().string());
  int64_t done = 0;
  for (bool last = false; !last;) {
    std::string part = std::exchange(bytes, {});
    last = !file.read_bytes(bytes);
    if (part.size() % width != 0)
      throw InputError("{} ends inside a {}-bit token id. Copy it again", file.path().string(),
                       8 * width);
    const int64_t first = std::exchange(done, done + static_cast<int64_t>(part.size() / width));
    sink({width == 2 ? Record::Kind::kIds16 : Record::Kind::kIds32, std::move(part), first + 1,
          first == 0, last});
  }
}

}  // namespace

void read_records(InputFile& file, int64_t vocabulary, const Sink& sink) {
  const std::string extension = file.extension();
  if (extension == ".bin") return read_token_ids(file, vocabulary, sink);
  Cursor text(file);
  const bool plain = extension == ".txt" || extension == ".md";
  if (!(plain ? text.reaches(0) : text.skip_white_space()))
    throw InputError("{} is empty", file.path().string());
  if (plain) return read_plain_text(text, sink);
  if (text.rest()[0] == '[') return read_json_array(text, sink);
  if (text.rest()[0] == '{' || extension.starts_with(".json")) return read_json_lines(text, sink);
  throw InputError("{} is neither JSON Lines nor a JSON array. If it is plain text, name it *.txt",
                   file.path().string());
}

}  // namespace zerotrain
