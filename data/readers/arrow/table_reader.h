// The interface to Apache Arrow. Arrow is large and optional, so the implementation is a separate
// shared library, which is loaded only when a file needs it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace zerotrain {

// Every method throws std::runtime_error with the cause.
class TableReader {
 public:
  // The filter is called once for each column, before the first row. A column that it declines is
  // not decoded.
  using ColumnFilter = std::function<bool(const std::string& name)>;
  // The sink receives a row as a JSON object, and the progress through the file, from 0 to 1.
  // Structs inside the row omit their null fields.
  using RowSink = std::function<void(std::string row, double progress)>;
  // A source appends the next chunk of bytes, and returns false at the end.
  using Source = std::function<bool(std::string& bytes)>;

  struct CellSink {
    std::function<void(std::vector<std::string> cells)> row;
    // Called, in file order, for a row whose number of cells differs from the first row's.
    std::function<void(std::string_view text, int64_t cells)> odd_row;
    // Called instead of `row` if a cell starts with a quote and does not end with one.
    std::function<void()> open_quote;
  };

  virtual ~TableReader() = default;

  virtual void read_parquet(const std::string& path, const ColumnFilter& keeps,
                            const RowSink& sink) const = 0;
  // Reads an Arrow IPC stream, as `datasets` saves, or an IPC file with a footer.
  virtual void read_arrow(const std::string& path, const ColumnFilter& keeps,
                          const RowSink& sink) const = 0;
  virtual void read_csv(const Source& text, char separator, const CellSink& sink) const = 0;
  // `codec` is "bz2" or "lz4".
  virtual Source decompress(const std::string& path, const std::string& codec) const = 0;
};

extern "C" const TableReader* zerotrain_table_reader();

}  // namespace zerotrain
