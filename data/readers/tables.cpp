#include "data/readers/tables.h"

#include <dlfcn.h>

#include <set>

#include "core/json.h"
#include "data/unicode.h"

namespace zerotrain {
namespace {

// In a build and in an installation alike, it lies in lib/, beside bin/.
const TableReader* load_table_reader(std::string& obstacle) {
  Dl_info own{};
  ::dladdr(reinterpret_cast<const void*>(&load_table_reader), &own);
  const Path name = own.dli_fname;
  const Path code =
      canonical(name.string().find(".so") != std::string::npos ? name : "/proc/self/exe");
  const Path library = code.parent_path().parent_path() / "lib" / "libzerotrain_tables.so";
  void* handle = ::dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    obstacle = exists(library)
                   ? ::dlerror()
                   : "this zerotrain was built without it";  // NOLINT(concurrency-mt-unsafe)
    return nullptr;
  }
  return reinterpret_cast<decltype(&zerotrain_table_reader)>(
      ::dlsym(handle, "zerotrain_table_reader"))();
}

bool is_blank(std::string_view text, std::string_view also = "") {
  return text.find_first_not_of(formatted(" \t\r\n{}", also)) == std::string_view::npos;
}

// The rows of a spreadsheet, as records.
class Sheet {
 public:
  Sheet(const Path& file, int64_t first_line, const RecordSink& sink)
      : file_(file), sink_(sink), line_(first_line) {}

  void add(std::vector<std::string> cells) {
    int64_t lines = 1;
    for (std::string& cell : cells) {
      if (first_invalid_utf8(cell) || cell.find('\0') != std::string::npos)
        reject("this is not UTF-8 text. Save the file as \"CSV UTF-8\"");
      cell = replace_all(cell, "\r\n", "\n");
      lines += std::ranges::count(cell, '\n');
    }
    if (!std::ranges::all_of(cells, [](const std::string& cell) { return is_blank(cell); }))
      names_.empty() ? name_columns(cells) : send(cells);
    line_ += lines;
    unparsed_bytes = 0;
  }

  void add_odd(std::string_view text, int64_t cells) {
    if (!is_blank(text, ",;")) {
      if (is_title()) reject_title();
      reject(
          formatted("this row has {}, and the header has {}. Put a cell that holds a separator, a "
                    "quote or a line break "
                    "in double quotes, and double the quotes inside it",
                    counted(cells, "cell"), names_.size()));
    }
    ++line_;
  }

  [[noreturn]] void reject(std::string_view problem) const {
    throw InputError("{}, line {}: {}", file_.string(), line_, problem);
  }

  void finish() const {
    if (!has_sent_) throw InputError("{} has a header and no rows", file_.string());
  }

  size_t unparsed_bytes = 0;

 private:
  void name_columns(const std::vector<std::string>& cells) {
    is_spaced_ = std::all_of(cells.begin() + 1, cells.end(),
                             [](const std::string& cell) { return cell.starts_with(' '); });
    std::set<std::string> seen;
    for (const std::string& cell : cells) {
      const std::string& name =
          names_.emplace_back(split(replace_all(cell, "\n", " "), '\n').at(0));
      if (!name.empty() && !seen.insert(lowercase(name)).second)
        reject(formatted("two columns are called {}; rename one", excerpt(name)));
    }
  }

  bool is_title() const {
    return !has_sent_ && !names_[0].empty() &&
           std::ranges::count(names_, "") + 1 == std::ssize(names_);
  }

  [[noreturn]] void reject_title() const {
    reject(
        formatted("this row has several cells, and the first row only {}. If that is a title, "
                  "remove it: the first row "
                  "must name the columns. Otherwise put this row's text in double quotes",
                  excerpt(names_[0])));
  }

  void send(std::vector<std::string>& cells) {
    std::vector<std::string> fields;
    for (size_t i = 0; i < cells.size(); ++i) {
      if (i > 0 && is_spaced_ && cells[i].starts_with(' ')) cells[i].erase(0, 1);
      if (!names_[i].empty())
        fields.push_back(formatted("{}:{}", Json(names_[i]).dump(), Json(cells[i]).dump()));
      if (i > 0 && !is_blank(cells[i]) && is_title()) reject_title();
    }
    has_sent_ = true;
    sink_({.kind = Record::Kind::kJson,
           .bytes = formatted("{{{}}}", join(fields, ",")),
           .line = line_,
           .all_text = true});
  }

  const Path& file_;
  const RecordSink& sink_;
  int64_t line_;
  std::vector<std::string> names_;
  bool is_spaced_ = false;  // a space follows each separator, to go by the header
  bool has_sent_ = false;
};

// Arrow would drop the quotes of a cell that only starts with one, as in: "Yes," he said.
class QuoteCheck {
 public:
  QuoteCheck(const Path& file, int64_t line, char separator)
      : file_(file), line_(line), separator_(separator) {}

  void add(std::string_view text) {
    for (const char letter : text) {
      if (state_ == State::kQuoted) {
        if (letter == '"') state_ = State::kClosed;
      } else if (letter == separator_ || letter == '\n' || letter == '\r') {
        state_ = State::kStart;
      } else if (letter == '"' && state_ != State::kPlain) {
        if (state_ == State::kStart) opened_in_ = line_;
        state_ = State::kQuoted;
      } else if (state_ != State::kClosed) {
        state_ = State::kPlain;
      } else if (letter != ' ') {
        reject();
      }
      if (letter == '\n') ++line_;
    }
  }

  void finish() const {
    if (state_ == State::kQuoted) reject();
  }

 private:
  enum class State : uint8_t { kStart, kPlain, kQuoted, kClosed };

  [[noreturn]] void reject() const {
    throw InputError(
        "{}, line {}: a cell starts with a double quote and does not end with it. Put the whole "
        "cell in double quotes and double those inside it, as saving it as CSV does",
        file_.string(), opened_in_);
  }

  const Path& file_;
  int64_t line_;
  char separator_;
  State state_ = State::kStart;
  int64_t opened_in_ = 0;
};

// The one that the header has most often outside quotes.
char separator_in(std::string_view text, char usual) {
  std::map<char, int> counts = {{usual, 0}};
  bool quoted = false;
  for (const char letter : text) {
    quoted = quoted != (letter == '"');
    if (!quoted && (letter == '\n' || letter == '\r')) break;
    if (!quoted && (letter == ',' || letter == ';' || letter == '\t')) ++counts[letter];
  }
  const auto most =
      std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; });
  return most->second > counts[usual] ? most->first : usual;
}

}  // namespace

void with_table_reader(const Path& file, const std::function<void(const TableReader&)>& use) {
  static std::string obstacle;
  static const TableReader* const kReader = load_table_reader(obstacle);
  if (kReader == nullptr) {
    throw InputError(
        "reading {} needs Apache Arrow, and {}. Run `pip install pyarrow==27.0.0` and build again, "
        "as "
        "scripts/build does; or save the data as JSON Lines",
        file.string(), obstacle);
  }
  try {
    use(*kReader);
  } catch (const Error&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw InputError("cannot read {}: {}. Copy, download or save it again", file.string(),
                     error.what());
  }
}

void read_columnar_table(InputFile& file, const RecordSink& sink) {
  const Path& path = file.path();
  if (!is_regular_file(path))
    throw InputError("{} is a pipe, and such a table must be a file", path.string());
  refuse_git_pointer(read_start_of(path, 64), path);
  int64_t rows = 0;
  const auto send = [&, size = static_cast<double>(file_size(path))](std::string row,
                                                                     double progress) {
    file.set_position(static_cast<int64_t>(progress * size));
    sink({Record::Kind::kJson, std::move(row), ++rows});
  };
  with_table_reader(path, [&](const TableReader& reader) {
    file.extension() == ".parquet" ? reader.read_parquet(path, send)
                                   : reader.read_arrow(path, send);
  });
  if (rows == 0) throw InputError("{} has no rows", path.string());
}

void read_separated_values(InputFile& file, const RecordSink& sink) {
  constexpr size_t kLongestHeader = 1 << 16;
  std::string start;
  while (start.size() < kLongestHeader && file.read_text(start)) {
  }
  if (is_blank(start, ",;")) throw InputError("{} is empty", file.path().string());
  // Excel's way to name the separator.
  const bool is_named =
      start.starts_with("sep=") && start.size() > 5 && is_blank(start.substr(5, 1));
  const size_t first = start.find_first_not_of(" \t\r\n,;", is_named ? 5 : 0);
  const std::string skipped = start.substr(0, start.find_last_of("\r\n", first) + 1);
  const char separator = is_named ? start[4]
                                  : separator_in(start.substr(skipped.size()),
                                                 file.extension() == ".tsv" ? '\t' : ',');
  start.erase(0, skipped.size());

  const int64_t first_line = 1 + std::ranges::count(skipped, '\n');
  Sheet sheet(file.path(), first_line, sink);
  QuoteCheck quotes(file.path(), first_line, separator);
  const auto text = [&](std::string& bytes) {
    const size_t before = bytes.size();
    const bool more = !start.empty() || file.read_text(bytes);
    bytes += std::exchange(start, {});
    quotes.add(std::string_view(bytes).substr(before));
    if (!more) quotes.finish();
    sheet.unparsed_bytes += bytes.size() - before;
    if (sheet.unparsed_bytes > 2 * kLargestRecord)
      sheet.reject(formatted("this row is larger than {}. Look for a quote that is not closed",
                             human_bytes(kLargestRecord)));
    return more;
  };
  with_table_reader(file.path(), [&](const TableReader& reader) {
    reader.read_csv(
        text, separator,
        {std::bind_front(&Sheet::add, &sheet), std::bind_front(&Sheet::add_odd, &sheet)});
  });
  sheet.finish();
}

}  // namespace zerotrain
