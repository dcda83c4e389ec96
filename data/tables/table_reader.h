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
  // A row as a JSON object, without its nulls, and how far through the file it is, from 0 to 1.
  using RowSink = std::function<void(std::string row, double progress)>;
  // Appends the next stretch. False at the end.
  using Source = std::function<bool(std::string& bytes)>;

  struct CellSink {
    std::function<void(std::vector<std::string> cells)> row;
    // In its turn, a row that has another number of cells than the first.
    std::function<void(std::string_view text, int64_t cells)> odd_row;
  };

  virtual ~TableReader() = default;

  virtual void read_parquet(const std::string& path, const RowSink& sink) const = 0;
  // A stream, as `datasets` saves them, or a file with a footer.
  virtual void read_arrow(const std::string& path, const RowSink& sink) const = 0;
  virtual void read_csv(const Source& text, char separator, const CellSink& sink) const = 0;
  virtual Source open_zstd(const std::string& path) const = 0;
};

extern "C" const TableReader* zerotrain_table_reader();

}  // namespace zerotrain
