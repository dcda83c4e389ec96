#include "data/readers/records.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <utility>

#include "core/json.h"
#include "data/readers/columns.h"
#include "data/readers/json_text.h"
#include "data/readers/tables.h"
#include "data/readers/token_files.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

constexpr std::string_view kWhiteSpace = " \t\r\n";
constexpr size_t kTextChunkBytes = size_t{1} << 18;
constexpr size_t kNone = std::string::npos;

// A buffered position in a file's text, which only moves forward.
class Cursor {
 public:
  explicit Cursor(InputFile& file) : file_(file) {}

  int64_t line() const { return line_; }
  std::string_view rest() const { return std::string_view(text_).substr(at_); }

  // Reads more text into `rest()`. Returns false at the end of the file.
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

  // Returns false at the end of the file.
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
bool ends_line(char letter) { return letter == '\n' || letter == '\r'; }

// A record runs to the end of its line, or of its last line if it is indented over several. An
// incomplete record ends where the next one starts, and the parser reports it.
size_t size_of_record(Cursor& text) {
  Nesting nesting;
  size_t size = 0;
  for (size_t at = 0; text.reaches(at); ++at) {
    const std::string_view rest = text.rest();
    if (ends_line(rest[at]) && (nesting.depth <= 0 || nesting.in_string)) break;
    if (rest[at] == '{' && at > 0 && ends_line(rest[at - 1]) &&
        std::string_view("[,:").find(rest[size - 1]) == kNone)
      break;
    nesting.pass(rest[at]);
    if (!ends_line(rest[at]) && rest[at] != ' ') size = at + 1;
  }
  return size;
}

void read_json_lines(Cursor& text, const RecordSink& sink) {
  while (text.skip_white_space()) {
    const int64_t line = text.line();
    sink({Record::Kind::kJson, text.take(size_of_record(text)), line});
  }
}

// An array's element runs up to the comma or bracket that follows it.
size_t size_of_element(Cursor& text) {
  Nesting nesting;
  for (size_t at = 0; text.reaches(at); ++at) {
    const char letter = text.rest()[at];
    if (nesting.in_string ? letter == '\n'  // the parser will report the newline
                          : nesting.depth == 0 && (letter == ',' || letter == ']'))
      return at;
    nesting.pass(letter);
  }
  text.reject("the file ends before the array is closed");
}

void read_json_array(Cursor& text, const RecordSink& sink) {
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

// Finds a place that no token crosses: the start of a line that begins with a letter, or else the
// space before a word.
std::optional<size_t> find_chunk_end(std::string_view text) {
  const auto is_letter = [&](size_t at) {
    return std::isalpha(text[at] & 0xFF) != 0 || (text[at] & 0xFF) > 0xE3;
  };
  for (size_t at = text.size() - 1; at > 2; --at) {
    if (is_letter(at) && text[at - 1] == '\n' &&
        kWhiteSpace.find(text[at - (text[at - 2] == '\r' ? 3 : 2)]) == kNone)
      return at;
  }
  if (text.size() < 4 * kTextChunkBytes) return std::nullopt;
  for (size_t at = text.size() - 2; at > 1; --at) {
    if (text[at] == ' ' && is_letter(at + 1) && kWhiteSpace.find(text[at - 1]) == kNone) return at;
  }
  return character_start(text, text.size() - 1 - (text[text.size() - 1] == '\n' ? 1 : 0));
}

void read_plain_text(Cursor& text, const RecordSink& sink) {
  for (bool first = true, last = false; !last; first = false) {
    std::optional<size_t> chunk_end;
    for (size_t wanted = kTextChunkBytes; !chunk_end && text.reaches(wanted); wanted *= 2)
      chunk_end = find_chunk_end(text.rest().substr(0, wanted));
    last = !chunk_end;
    const int64_t line = text.line();
    sink({Record::Kind::kText,
          replace_all(text.take(std::max<size_t>(chunk_end.value_or(kNone), 1)), "\r\n", "\n"),
          line, first, last});
  }
}

// Whether the text starts with a JSON object on a line of its own, or with an array of objects.
bool starts_with_records(Cursor& text) {
  text.reaches(kTextChunkBytes);
  std::string opening;
  for (const char letter : text.rest()) {
    if (kWhiteSpace.find(letter) == kNone) opening += letter;
    if (opening.size() == 3) break;
  }
  if (!opening.starts_with("{\"")) return opening == "[{\"";
  const size_t start = text.rest().find('{');
  size_t end = start;
  while (text.reaches(end) && !ends_line(text.rest()[end])) ++end;
  return Json::accept(text.rest().substr(start, end - start));
}

void read_json_or_text(InputFile& file, const RecordSink& sink) {
  const std::string extension = file.extension();
  Cursor text(file);
  const bool plain = extension == ".txt" || extension == ".md";
  if (!(plain ? text.reaches(0) : text.skip_white_space()))
    throw EmptyFile("{} is empty", file.path().string());
  if (plain && starts_with_records(text)) {
    throw InputError(
        "{} is named as plain text, but holds JSON Lines or a JSON array. If those are records, "
        "name it *.jsonl; to train on the JSON itself, give it as the \"text\" of records",
        file.path().string());
  }
  if (plain) return read_plain_text(text, sink);
  if (text.rest()[0] == '[') return read_json_array(text, sink);
  if (text.rest()[0] == '{' || extension.starts_with(".json")) return read_json_lines(text, sink);
  throw InputError(
      "{} is neither JSON Lines nor a JSON array. If it is plain text, name it *.txt; if a table, "
      "*.csv",
      file.path().string());
}

}  // namespace

void read_records(InputFile& file, const DataOptions& options, const RecordSink& sink) {
  // Readers choose their columns before the first record, so `table` is constant once it is shared.
  const auto table = std::make_shared<TableColumns>();
  table->partition = partition_of(file.path());
  const auto keeps = [&](const std::string& column) {
    const bool is_read = options.prompts || may_be_read(column, options.columns);
    if (!is_read) table->unread.push_back(column);
    return is_read;
  };
  bool is_empty = true;
  const auto send = [&](Record record) {
    is_empty = false;
    record.table = table;
    sink(std::move(record));
  };
  const std::string extension = file.extension();
  if (extension == ".bin" || extension == ".npy") {
    read_token_ids(file, options, send);
  } else if (extension == ".parquet" || extension == ".arrow" || extension == ".feather" ||
             extension == ".ipc") {
    read_columnar_table(file, keeps, send);
  } else if (extension == ".csv" || extension == ".tsv") {
    read_separated_values(file, options.columns, keeps, send);
  } else {
    read_json_or_text(file, send);
  }
  if (is_empty) throw EmptyFile("{} has no rows", file.path().string());
}

}  // namespace zerotrain
