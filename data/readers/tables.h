// Parquet, Arrow, CSV and TSV files, whose rows become JSON records.
#pragma once

#include "data/readers/arrow/table_reader.h"
#include "data/readers/records.h"

namespace zerotrain {

// Calls `use` with the reader. Its errors, and its absence, become an InputError that names `file`.
void with_table_reader(const Path& file, const std::function<void(const TableReader&)>& use);

// These throw InputError. A record's line is its row's number, in the first.
void read_columnar_table(InputFile& file, const TableReader::ColumnFilter& keeps,
                         const RecordSink& sink);
void read_separated_values(InputFile& file, const Columns& columns,
                           const TableReader::ColumnFilter& keeps, const RecordSink& sink);

}  // namespace zerotrain
