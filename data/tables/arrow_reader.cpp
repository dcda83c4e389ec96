#include <arrow/array.h>
#include <arrow/csv/parser.h>
#include <arrow/extension_type.h>
#include <arrow/io/compressed.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/compression.h>
#include <nlohmann/json.hpp>
#include <parquet/arrow/reader.h>

#include <cmath>
#include <map>

#include "table_reader.h"

namespace zerotrain {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kStretch = 1 << 18;

void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <class Value>
Value checked(arrow::Result<Value> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

Json value_at(const arrow::Array& array, int64_t index);

// A table has null for the fields that only other rows have.
Json object_at(const arrow::FieldVector& fields, const arrow::ArrayVector& columns, int64_t index) {
  Json object = Json::object();
  for (size_t i = 0; i < fields.size(); ++i) {
    if (Json value = value_at(*columns[i], index); !value.is_null())
      object[fields[i]->name()] = std::move(value);
  }
  return object;
}

template <class Lists>
Json list_at(const arrow::Array& array, int64_t index) {
  const auto& lists = static_cast<const Lists&>(array);
  Json list = Json::array();
  for (int64_t i = 0; i < lists.value_length(index); ++i)
    list.push_back(value_at(*lists.values(), lists.value_offset(index) + i));
  return list;
}

Json map_at(const arrow::Array& array, int64_t index) {
  Json object = Json::object();
  for (Json& entry : list_at<arrow::MapArray>(array, index))
    object[entry.front().is_string() ? entry.front().get<std::string>() : entry.front().dump()] =
        entry.size() > 1 ? std::move(entry.back()) : Json();
  return object;
}

Json extension_at(const arrow::ExtensionArray& array, int64_t index) {
  Json stored = value_at(*array.storage(), index);
  return array.extension_type()->extension_name() == "arrow.json"
             ? Json::parse(stored.get<std::string>())
             : stored;
}

template <class Values>
Json plain_at(const arrow::Array& array, int64_t index) {
  return static_cast<const Values&>(array).GetView(index);
}

Json value_at(const arrow::Array& array, int64_t index) {
  using Type = arrow::Type;
  if (array.IsNull(index)) return nullptr;
  switch (array.type_id()) {
    case Type::BOOL:
      return plain_at<arrow::BooleanArray>(array, index);
    case Type::INT32:
      return plain_at<arrow::Int32Array>(array, index);
    case Type::INT64:
      return plain_at<arrow::Int64Array>(array, index);
    case Type::STRING:
      return plain_at<arrow::StringArray>(array, index);
    case Type::LARGE_STRING:
      return plain_at<arrow::LargeStringArray>(array, index);
    case Type::LIST:
      return list_at<arrow::ListArray>(array, index);
    case Type::LARGE_LIST:
      return list_at<arrow::LargeListArray>(array, index);
    case Type::LIST_VIEW:
      return list_at<arrow::ListViewArray>(array, index);
    case Type::LARGE_LIST_VIEW:
      return list_at<arrow::LargeListViewArray>(array, index);
    case Type::FIXED_SIZE_LIST:
      return list_at<arrow::FixedSizeListArray>(array, index);
    case Type::MAP:
      return map_at(array, index);
    case Type::STRUCT:
      return object_at(array.type()->fields(),
                       static_cast<const arrow::StructArray&>(array).fields(), index);
    case Type::EXTENSION:
      return extension_at(static_cast<const arrow::ExtensionArray&>(array), index);
    case Type::DICTIONARY: {
      const auto& coded = static_cast<const arrow::DictionaryArray&>(array);
      return value_at(*coded.dictionary(), coded.GetValueIndex(index));
    }
    case Type::BINARY:
    case Type::LARGE_BINARY:
    case Type::BINARY_VIEW:
    case Type::FIXED_SIZE_BINARY:
      return {{"bytes", true}};  // which no record form takes for text
    default:
      break;
  }
  const std::string text = checked(array.GetScalar(index))->ToString();
  if (!arrow::is_numeric(array.type_id())) return text;
  return Json::accept(text) ? Json::parse(text) : Json();  // pandas has NaN for what is missing
}

void send_rows(const arrow::RecordBatch& batch, double progress, const TableReader::RowSink& sink) {
  for (int64_t row = 0; row < batch.num_rows(); ++row) {
    std::string text;
    try {
      text = object_at(batch.schema()->fields(), batch.columns(), row).dump();
    } catch (const Json::exception& error) {
      throw std::runtime_error(error.what());
    }
    sink(std::move(text), progress);
  }
}

// The parser's rows and those that it passed over, in their order.
void send_cells(const arrow::csv::BlockParser& parser,
                const std::map<int64_t, std::pair<std::string, int64_t>>& odd_rows,
                const TableReader::CellSink& sink) {
  std::vector<std::vector<std::string>> rows(parser.num_rows());
  for (int32_t column = 0; column < parser.num_cols() && !rows.empty(); ++column) {
    auto row = rows.begin();
    check(parser.VisitColumn(column, [&](const uint8_t* bytes, uint32_t size, bool /*quoted*/,
                                         bool /*missing*/ = false) {
      (row++)->emplace_back(reinterpret_cast<const char*>(bytes), size);
      return arrow::Status::OK();
    }));
  }
  auto row = rows.begin();
  for (int64_t number = 1; number <= parser.total_num_rows(); ++number) {
    if (const auto odd = odd_rows.find(number); odd != odd_rows.end()) {
      sink.odd_row(odd->second.first, odd->second.second);
    } else {
      sink.row(std::move(*row++));
    }
  }
}

class ArrowReader final : public TableReader {
 public:
  void read_parquet(const std::string& path, const RowSink& sink) const override {
    parquet::ReaderProperties file_options;
    file_options.enable_buffered_stream();  // or a row group's columns are read whole
    file_options.set_buffer_size(kStretch);
    file_options.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties options(/*use_threads=*/false);
    options.set_pre_buffer(false);
    options.set_batch_size(128);
    options.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.OpenFile(path, /*memory_map=*/false, file_options));
    const auto file = checked(builder.properties(options)->Build());
    const auto all_rows = static_cast<double>(file->parquet_reader()->metadata()->num_rows());
    const auto batches = checked(file->GetRecordBatchReader());
    double rows = 0;
    while (const auto batch = checked(batches->Next())) {
      rows += static_cast<double>(batch->num_rows());
      send_rows(*batch, rows / all_rows, sink);
    }
  }

  void read_arrow(const std::string& path, const RowSink& sink) const override {
    const auto file = checked(arrow::io::ReadableFile::Open(path));
    auto options = arrow::ipc::IpcReadOptions::Defaults();
    options.use_threads = false;
    // A file with a footer has a stream inside.
    check(file->Seek(checked(file->ReadAt(0, 6))->ToString() == "ARROW1" ? 8 : 0));
    const auto size = static_cast<double>(checked(file->GetSize()));
    const auto batches = checked(arrow::ipc::RecordBatchStreamReader::Open(file, options));
    while (const auto batch = checked(batches->Next())) {
      check(batch->ValidateFull());
      send_rows(*batch, static_cast<double>(checked(file->Tell())) / size, sink);
    }
  }

  void read_csv(const Source& text, char separator, const CellSink& sink) const override {
    std::map<int64_t, std::pair<std::string, int64_t>> odd_rows;
    auto options = arrow::csv::ParseOptions::Defaults();
    options.delimiter = separator;
    options.newlines_in_values = true;
    options.ignore_empty_lines = false;
    options.invalid_row_handler = [&](const arrow::csv::InvalidRow& row) {
      odd_rows[row.number] = {std::string(row.text), row.actual_columns};
      return arrow::csv::InvalidRowResult::Skip;
    };
    std::string rest;
    int32_t columns = -1;
    for (bool more = true; more || !rest.empty();) {
      // Twice as much each time, so a long row is not parsed over and over. A line's end stays
      // whole.
      const size_t wanted = std::max<size_t>(2 * rest.size(), kStretch);
      while (more && (rest.size() < wanted || rest.back() == '\r')) more = text(rest);
      arrow::csv::BlockParser parser(options, columns, /*first_row=*/1, /*max_num_rows=*/INT32_MAX);
      uint32_t used = 0;
      check(more ? parser.Parse(rest, &used) : parser.ParseFinal(rest, &used));
      if (used == 0 && !more) throw std::runtime_error("its last row is not whole");
      if (parser.num_rows() > 0) columns = parser.num_cols();
      send_cells(parser, std::exchange(odd_rows, {}), sink);
      rest.erase(0, used);
    }
  }

  Source open_zstd(const std::string& path) const override {
    const std::shared_ptr codec = checked(arrow::util::Codec::Create(arrow::Compression::ZSTD));
    const auto stream = checked(arrow::io::CompressedInputStream::Make(
        codec.get(), checked(arrow::io::ReadableFile::Open(path))));
    return [codec, stream](std::string& bytes) {
      const auto stretch = checked(stream->Read(kStretch));
      bytes += std::string_view(*stretch);
      return stretch->size() > 0;
    };
  }
};

}  // namespace

const TableReader* zerotrain_table_reader() {
  static const ArrowReader kReader;
  return &kReader;
}

}  // namespace zerotrain
