#pragma once

#include "data/data_options.h"
#include "data/dataset.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// The files of each source. No sample has records of two.
using Sources = std::vector<std::vector<Path>>;

std::vector<Path> files_of(const Sources& sources);

// Writes the files' samples in their order, tokenising on a thread for each of `cores`. Throws
// InputError that lists the bad records, unless the options say to skip them.
void tokenize_files(const Sources& sources, const DataOptions& options,
                    const std::vector<int>& cores, DatasetWriter& writer, Log& log);

// The bytes of those that have a size.
int64_t stored_bytes(const std::vector<Path>& files);

}  // namespace zerotrain
