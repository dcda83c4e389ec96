// Parquet, Arrow, CSV and TSV files, whose rows become JSON records.
#pragma once

#include "data/readers/arrow/table_reader.h"
#include "data/readers/records.h"

namespace zerotrain {

// Calls `use` with the table reader. An error of the reader, or its absence, becomes an InputError
// that names `file`.
void with_table_reader(const Path& file, const std::function<void(const TableReader&)>& use);

// Both functions throw InputError. In a columnar table, a record's line is its row's number.
void read_columnar_table(InputFile& file, const TableReader::ColumnFilter& keeps,
                         const RecordSink& sink);
void read_separated_values(InputFile& file, const Columns& columns,
                           const TableReader::ColumnFilter& keeps, const RecordSink& sink);

}  // namespace zerotrain
