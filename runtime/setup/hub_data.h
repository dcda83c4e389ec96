#pragma once

#include "data/readers/finding.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// For each dataset's "org/name", the commit that is read.
using DatasetCommits = std::map<std::string, std::string>;

// The files of "org/name[:config][:split]" in the Hugging Face cache, which are downloaded if need
// be. They are of the dataset's commit in `commits`, or else of its newest, which is then added.
// Throws InputError.
std::vector<Path> fetch_dataset(const std::string& given, Use use, DatasetCommits& commits,
                                Log& log);

}  // namespace zerotrain
