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
#include <parquet/file_reader.h>
#include <parquet/metadata.h>
#include <parquet/schema.h>

#include <cmath>
#include <map>
#include <numeric>

#include "table_reader.h"

namespace zerotrain {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kChunkBytes = 1 << 18;

void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <class Value>
Value checked(arrow::Result<Value> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

Json value_at(const arrow::Array& array, int64_t index);

// A struct has null for the fields that only other rows have.
Json struct_at(const arrow::StructArray& structs, int64_t index) {
  Json object = Json::object();
  for (int i = 0; i < structs.num_fields(); ++i) {
    if (Json value = value_at(*structs.field(i), index); !value.is_null())
      object[structs.type()->field(i)->name()] = std::move(value);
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
    case Type::STRING_VIEW:
      return plain_at<arrow::StringViewArray>(array, index);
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
      return struct_at(static_cast<const arrow::StructArray&>(array), index);
    case Type::EXTENSION:
      return extension_at(static_cast<const arrow::ExtensionArray&>(array), index);
    case Type::DICTIONARY: {
      const auto& encoded = static_cast<const arrow::DictionaryArray&>(array);
      return value_at(*encoded.dictionary(), encoded.GetValueIndex(index));
    }
    case Type::BINARY:
    case Type::LARGE_BINARY:
    case Type::BINARY_VIEW:
    case Type::FIXED_SIZE_BINARY:
      return {{"bytes", true}};  // a placeholder that no record form accepts as text
    default:
      break;
  }
  const std::string text = checked(array.GetScalar(index))->ToString();
  if (!arrow::is_numeric(array.type_id())) return text;
  if (!Json::accept(text)) return nullptr;  // pandas writes NaN for a missing value
  // Arrow prints 1.0 as 1.
  return arrow::is_floating(array.type_id()) ? Json(Json::parse(text).get<double>())
                                             : Json::parse(text);
}

void send_rows(const arrow::RecordBatch& batch, double progress, const TableReader::RowSink& sink) {
  for (int64_t row = 0; row < batch.num_rows(); ++row) {
    std::string text;
    try {
      Json object = Json::object();
      for (int i = 0; i < batch.num_columns(); ++i)
        object[batch.column_name(i)] = value_at(*batch.column(i), row);
      text = object.dump();
    } catch (const Json::exception& error) {
      throw std::runtime_error(error.what());
    }
    sink(std::move(text), progress);
  }
}

// Decodes only the columns that are kept. Arrow reads an empty list as "all columns", so one column
// always stays.
arrow::ipc::IpcReadOptions options_for(const arrow::Schema& schema,
                                       const TableReader::ColumnFilter& keeps) {
  auto options = arrow::ipc::IpcReadOptions::Defaults();
  options.use_threads = false;
  for (int i = 0; i < schema.num_fields(); ++i) {
    if (keeps(schema.field(i)->name())) options.included_fields.push_back(i);
  }
  if (options.included_fields.empty() && schema.num_fields() > 0) options.included_fields = {0};
  return options;
}

std::string in_quotes(std::string_view cell) {
  std::string text = "\"";
  for (const char letter : cell) text.append(letter == '"' ? 2 : 1, letter);
  return text + '"';
}

// Sends the parsed rows and the odd rows that the parser skipped, in the order of the file.
void send_cells(const arrow::csv::BlockParser& parser, std::string_view text,
                const std::map<int64_t, std::pair<std::string, int64_t>>& odd_rows,
                const TableReader::CellSink& sink) {
  std::vector<std::vector<std::string>> rows(parser.num_rows());
  std::vector<std::vector<int32_t>> quoted_columns(rows.size());
  for (int32_t column = 0; column < parser.num_cols() && !rows.empty(); ++column) {
    size_t row = 0;
    check(parser.VisitColumn(
        column, [&](const uint8_t* bytes, uint32_t size, bool quoted, bool /*missing*/ = false) {
          if (quoted) quoted_columns[row].push_back(column);
          rows[row++].emplace_back(reinterpret_cast<const char*>(bytes), size);
          return arrow::Status::OK();
        }));
  }
  size_t row = 0;
  size_t at = 0;
  for (int64_t number = 1; number <= parser.total_num_rows(); ++number) {
    if (const auto odd = odd_rows.find(number); odd != odd_rows.end()) {
      sink.odd_row(odd->second.first, odd->second.second);
      continue;
    }
    // Arrow drops the quotes of `"Yes," he said`. Spaces after the closing quote do no harm.
    for (const int32_t column : quoted_columns[row]) {
      if (!rows[row][column].ends_with(' ')) at = text.find(in_quotes(rows[row][column]), at);
    }
    at == std::string_view::npos ? sink.open_quote() : sink.row(std::move(rows[row]));
    ++row;
  }
}

class ArrowReader final : public TableReader {
 public:
  void read_parquet(const std::string& path, const ColumnFilter& keeps,
                    const RowSink& sink) const override {
    parquet::ReaderProperties file_options;
    file_options.enable_buffered_stream();  // or else a row group's columns are read whole
    file_options.set_buffer_size(kChunkBytes);
    file_options.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties options(/*use_threads=*/false);
    options.set_pre_buffer(false);
    options.set_batch_size(128);
    options.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.OpenFile(path, /*memory_map=*/false, file_options));
    const auto file = checked(builder.properties(options)->Build());
    const auto metadata = file->parquet_reader()->metadata();
    const auto all_rows = static_cast<double>(metadata->num_rows());
    std::vector<int> row_groups(metadata->num_row_groups());
    std::iota(row_groups.begin(), row_groups.end(), 0);
    // A nested column is stored as several leaves.
    std::vector<int> leaves;
    const parquet::schema::Node* column = nullptr;
    bool is_kept = false;
    for (int leaf = 0; leaf < metadata->num_columns(); ++leaf) {
      const parquet::schema::Node* root = metadata->schema()->GetColumnRoot(leaf);
      if (std::exchange(column, root) != root) is_kept = keeps(root->name());
      if (is_kept) leaves.push_back(leaf);
    }
    const auto batches = checked(file->GetRecordBatchReader(row_groups, leaves));
    double rows = 0;
    while (const auto batch = checked(batches->Next())) {
      rows += static_cast<double>(batch->num_rows());
      send_rows(*batch, rows / all_rows, sink);
    }
  }

  // An Arrow reader is given its columns when it is opened, so another is opened first for the
  // schema.
  void read_arrow(const std::string& path, const ColumnFilter& keeps,
                  const RowSink& sink) const override {
    const auto file = checked(arrow::io::ReadableFile::Open(path));
    const auto send = [&](const arrow::RecordBatch& batch, double progress) {
      check(batch.ValidateFull());
      send_rows(batch, progress, sink);
    };
    if (checked(file->Read(6))->ToString() == "ARROW1") {
      using Reader = arrow::ipc::RecordBatchFileReader;
      const auto options = options_for(*checked(Reader::Open(file))->schema(), keeps);
      const auto batches = checked(Reader::Open(file, options));
      const int count = batches->num_record_batches();
      for (int i = 0; i < count; ++i)
        send(*checked(batches->ReadRecordBatch(i)), (i + 1.0) / count);
      return;
    }
    using Reader = arrow::ipc::RecordBatchStreamReader;
    check(file->Seek(0));
    const auto options = options_for(*checked(Reader::Open(file))->schema(), keeps);
    check(file->Seek(0));
    const auto batches = checked(Reader::Open(file, options));
    const auto size = static_cast<double>(checked(file->GetSize()));
    while (const auto batch = checked(batches->Next()))
      send(*batch, static_cast<double>(checked(file->Tell())) / size);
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
    for (bool more = true; more;) {
      // The buffer doubles each time, so that a long row is not parsed over and over. A "\r\n" is
      // never split.
      const size_t wanted = std::max<size_t>(2 * rest.size(), kChunkBytes);
      while (more && (rest.size() < wanted || rest.back() == '\r')) more = text(rest);
      // With a final newline, only a quote that is never closed leaves anything unparsed.
      if (!more) rest += '\n';
      arrow::csv::BlockParser parser(options, columns, /*first_row=*/1, /*max_num_rows=*/INT32_MAX);
      uint32_t used = 0;
      const arrow::Status status = parser.Parse(rest, &used);
      if (!status.ok() && columns < 0) continue;  // the header is not complete yet
      check(status);
      if (parser.num_rows() > 0) columns = parser.num_cols();
      send_cells(parser, rest, std::exchange(odd_rows, {}), sink);
      rest.erase(0, used);
    }
    if (!rest.empty()) sink.open_quote();
  }

  Source decompress(const std::string& path, const std::string& name) const override {
    using arrow::util::Codec;
    const std::shared_ptr codec = checked(Codec::Create(checked(Codec::GetCompressionType(name))));
    const auto stream = checked(arrow::io::CompressedInputStream::Make(
        codec.get(), checked(arrow::io::ReadableFile::Open(path))));
    return [codec, stream](std::string& bytes) {
      const auto chunk = checked(stream->Read(kChunkBytes));
      bytes += std::string_view(*chunk);
      return chunk->size() > 0;
    };
  }
};

}  // namespace

const TableReader* zerotrain_table_reader() {
  static const ArrowReader kReader;
  return &kReader;
}

}  // namespace zerotrain
