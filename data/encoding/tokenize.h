#pragma once

#include "data/data_options.h"
#include "data/dataset.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// The files of each data source. No sample mixes records from two sources.
using Sources = std::vector<std::vector<Path>>;

std::vector<Path> files_of(const Sources& sources);

// Writes the files' samples in their order, tokenising on a thread for each of `cores`. Throws
// InputError that lists the bad records, unless the options say to skip them.
void tokenize_files(const Sources& sources, const DataOptions& options,
                    const std::vector<int>& cores, DatasetWriter& writer, Log& log);

// The total size of the regular files among `files`. A pipe counts as 0.
int64_t stored_bytes(const std::vector<Path>& files);

}  // namespace zerotrain
