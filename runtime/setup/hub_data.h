#pragma once

#include "data/readers/finding.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// For each dataset's "org/name", the commit that is read.
using DatasetCommits = std::map<std::string, std::string>;

// Returns the files of "org/name[:config][:split]" in the Hugging Face cache, and downloads them if
// need be. It takes the dataset's commit from `commits`, or else takes the newest and adds it
// there. Throws InputError.
std::vector<Path> fetch_dataset(const std::string& given, Use use, DatasetCommits& commits,
                                Log& log);

}  // namespace zerotrain
