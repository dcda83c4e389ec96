#include "data/readers/tables.h"

#include <dlfcn.h>

#include <set>

#include "core/json.h"
#include "data/readers/columns.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

// The library lies in lib/, beside bin/, in a build and in an installation alike.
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

// Turns the rows of a spreadsheet into records.
class Sheet {
 public:
  Sheet(const Path& file, int64_t first_line, const TableReader::ColumnFilter& keeps,
        const RecordSink& sink)
      : file_(file), keeps_(keeps), sink_(sink), line_(first_line) {}

  void add(std::vector<std::string> cells) {
    int64_t lines = 1;
    bool is_text = true;
    for (std::string& cell : cells) {
      is_text = is_text && !first_invalid_utf8(cell) && cell.find('\0') == std::string::npos;
      cell = replace_all(cell, "\r\n", "\n");
      lines += std::ranges::count(cell, '\n');
    }
    if (!is_text) {
      send_bad("this is not UTF-8 text. Save the file as \"CSV UTF-8\"");
    } else if (!std::ranges::all_of(cells, [](const auto& cell) { return is_blank(cell); })) {
      column_count_ == 0 ? name_columns(cells) : send(cells);
    }
    line_ += lines;
    unparsed_bytes = 0;
  }

  void add_odd(std::string_view text, int64_t cells) {
    if (!is_blank(text, ",;")) {
      if (title_) reject_title();
      send_bad(formatted(
          "this row has {}, and the header has {}. Put a cell that holds a separator, a quote or "
          "a line break in double quotes, and double the quotes inside it",
          counted(cells, "cell"), column_count_));
    }
    line_ += 1 + std::ranges::count(text, '\n');
    unparsed_bytes = 0;
  }

  // An unclosed quote ends the reading, since no later row can be trusted.
  [[noreturn]] void reject_quote() const {
    reject(
        "a cell starts with a double quote and does not end with it. Put the whole cell in double "
        "quotes and double those inside it, as saving it as CSV does");
  }

  [[noreturn]] void reject(std::string_view problem) const {
    throw InputError("{}", located(problem));
  }

  void finish() const {
    if (!has_sent_) throw EmptyFile("{} has a header and no rows", file_.string());
  }

  size_t unparsed_bytes = 0;

 private:
  std::string located(std::string_view problem) const {
    return formatted("{}, line {}: {}", file_.string(), line_, problem);
  }

  // As pandas names it. Such a column is often an index.
  static std::string name_of_unnamed(size_t column) { return formatted("Unnamed: {}", column); }

  void name_columns(const std::vector<std::string>& cells) {
    column_count_ = cells.size();
    is_spaced_ = std::all_of(cells.begin() + 1, cells.end(),
                             [](const std::string& cell) { return cell.starts_with(' '); });
    std::set<std::string> seen;
    for (size_t i = 0; i < cells.size(); ++i) {
      const std::string name = split(replace_all(cells[i], "\n", " "), '\n').at(0);
      if (name.empty()) {
        if (keeps_(name_of_unnamed(i))) unnamed_.push_back(i);
        continue;
      }
      title_ = i == 0 ? std::optional(name) : std::nullopt;
      if (!keeps_(name)) continue;
      if (!seen.insert(lowercase(name)).second)
        reject(formatted("two columns are called {}; rename one", excerpt(name)));
      keys_.emplace_back(i, Json(name).dump());
    }
  }

  [[noreturn]] void reject_title() const {
    reject(formatted(
        "this row has several cells, and the first row only {}. If that is a title, remove it: "
        "the first row must name the columns. Otherwise put this row's text in double quotes",
        excerpt(*title_)));
  }

  void send(std::vector<std::string>& cells) {
    if (title_ && !std::all_of(cells.begin() + 1, cells.end(),
                               [](const std::string& cell) { return is_blank(cell); }))
      reject_title();
    std::vector<std::string> fields;
    for (const auto& [i, key] : keys_) {
      if (i > 0 && is_spaced_ && cells[i].starts_with(' ')) cells[i].erase(0, 1);
      fields.push_back(formatted("{}:{}", key, Json(cells[i]).dump()));
    }
    for (const size_t i : unnamed_) {
      if (!is_blank(cells[i]))
        fields.push_back(formatted("\"{}\":{}", name_of_unnamed(i), Json(cells[i]).dump()));
    }
    has_sent_ = true;
    if (!keys_.empty()) title_.reset();
    sink_({Record::Kind::kJson, formatted("{{{}}}", join(fields, ",")), line_});
  }

  void send_bad(std::string_view problem) {
    if (column_count_ == 0) reject(problem);
    has_sent_ = true;
    sink_({Record::Kind::kBad, located(problem), line_});
  }

  const Path& file_;
  const TableReader::ColumnFilter& keeps_;
  const RecordSink& sink_;
  int64_t line_;
  size_t column_count_ = 0;                           // 0 before the header
  std::vector<std::pair<size_t, std::string>> keys_;  // the kept columns' indices and names
  std::vector<size_t> unnamed_;
  std::optional<std::string> title_;  // the header's only name, while it may be a title
  bool is_spaced_ = false;            // in the header, a space follows each separator
  bool has_sent_ = false;
};

// Picks the separator that gives the header the most known fields, and then the most columns.
char separator_in(std::string_view text, char usual, const Columns& columns) {
  const auto merit = [&](char separator) {
    std::vector<std::string> names(1);
    bool quoted = false;
    for (const char letter : text) {
      quoted = quoted != (letter == '"');
      if (!quoted && (letter == '\n' || letter == '\r')) break;
      if (!quoted && letter == separator) {
        names.emplace_back();
      } else if (letter != '"') {
        names.back() += letter;
      }
    }
    const auto is_read = [&](const std::string& name) {
      return may_be_read(split(name, '\n').at(0), columns);
    };
    return std::pair(std::ranges::count_if(names, is_read), names.size());
  };
  return std::ranges::max({usual, ',', ';', '\t'}, {}, merit);
}

}  // namespace

void with_table_reader(const Path& file, const std::function<void(const TableReader&)>& use) {
  static std::string obstacle;
  static const TableReader* const kReader = load_table_reader(obstacle);
  if (kReader == nullptr) {
    throw InputError(
        "reading {} needs Apache Arrow, and {}. Run `pip install pyarrow==27.0.0` and build again, "
        "as scripts/build does; or save the data as JSON Lines",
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

void read_columnar_table(InputFile& file, const TableReader::ColumnFilter& keeps,
                         const RecordSink& sink) {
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
    file.extension() == ".parquet" ? reader.read_parquet(path, keeps, send)
                                   : reader.read_arrow(path, keeps, send);
  });
}

void read_separated_values(InputFile& file, const Columns& columns,
                           const TableReader::ColumnFilter& keeps, const RecordSink& sink) {
  constexpr size_t kLongestHeader = 1 << 16;
  std::string start;
  while (start.size() < kLongestHeader && file.read_text(start)) {
  }
  if (is_blank(start, ",;\"")) throw EmptyFile("{} is empty", file.path().string());
  // Excel names the separator in a first line such as "sep=;".
  const bool is_named =
      start.starts_with("sep=") && start.size() > 5 && is_blank(start.substr(5, 1));
  const size_t first = start.find_first_not_of(" \t\r\n,;", is_named ? 5 : 0);
  const std::string skipped = start.substr(0, start.find_last_of("\r\n", first) + 1);
  const char separator = is_named ? start[4]
                                  : separator_in(start.substr(skipped.size()),
                                                 file.extension() == ".tsv" ? '\t' : ',', columns);
  start.erase(0, skipped.size());

  const int64_t first_line = 1 + std::ranges::count(skipped, '\n');
  Sheet sheet(file.path(), first_line, keeps, sink);
  const auto text = [&](std::string& bytes) {
    const size_t before = bytes.size();
    const bool more = !start.empty() || file.read_text(bytes);
    bytes += std::exchange(start, {});
    sheet.unparsed_bytes += bytes.size() - before;
    if (sheet.unparsed_bytes > 2 * kLargestRecord)
      sheet.reject(formatted("this row is larger than {}. Look for a quote that is not closed",
                             human_bytes(kLargestRecord)));
    return more;
  };
  with_table_reader(file.path(), [&](const TableReader& reader) {
    reader.read_csv(text, separator,
                    {std::bind_front(&Sheet::add, &sheet), std::bind_front(&Sheet::add_odd, &sheet),
                     std::bind_front(&Sheet::reject_quote, &sheet)});
  });
  sheet.finish();
}

}  // namespace zerotrain
