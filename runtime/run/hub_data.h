#pragma once

#include "data/readers/finding.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// The files of "org/name[:config][:split]" in the Hugging Face cache, which are downloaded if need
// be. Throws InputError.
std::vector<Path> fetch_dataset(const std::string& given, Use use, Log& log);

}  // namespace zerotrain
