// What zerotrain takes of Apache Arrow. It is a library of its own, which is loaded only when a
// file needs it, since Arrow is large and optional.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace zerotrain {

// All of it throws std::runtime_error with the cause.
class TableReader {
 public:
  // Is asked once for each column, before the first row. What it declines is not decoded.
  using ColumnFilter = std::function<bool(const std::string& name)>;
  // A row as a JSON object, and how far through the file it is, from 0 to 1. The structs inside it
  // lack their null fields.
  using RowSink = std::function<void(std::string row, double progress)>;
  // Appends the next stretch. False at the end.
  using Source = std::function<bool(std::string& bytes)>;

  struct CellSink {
    std::function<void(std::vector<std::string> cells)> row;
    // In its turn, a row that has another number of cells than the first.
    std::function<void(std::string_view text, int64_t cells)> odd_row;
    // In place of a row that has a cell which starts with a quote and does not end with it.
    std::function<void()> open_quote;
  };

  virtual ~TableReader() = default;

  virtual void read_parquet(const std::string& path, const ColumnFilter& keeps,
                            const RowSink& sink) const = 0;
  // A stream, as `datasets` saves them, or a file with a footer.
  virtual void read_arrow(const std::string& path, const ColumnFilter& keeps,
                          const RowSink& sink) const = 0;
  virtual void read_csv(const Source& text, char separator, const CellSink& sink) const = 0;
  // `codec` is "bz2" or "lz4".
  virtual Source decompress(const std::string& path, const std::string& codec) const = 0;
};

extern "C" const TableReader* zerotrain_table_reader();

}  // namespace zerotrain
