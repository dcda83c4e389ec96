// Finds the files on the disk that a name, a glob or a folder stands for.
#pragma once

#include "data/readers/splits.h"

namespace zerotrain {

// `name` is a file, or "folder[:config][:split]" for a split of a folder's data, or else a glob,
// whose matches are sorted by name. Logs the files that are skipped. Throws InputError.
std::vector<Path> find_data_files(const std::string& name, Use use, Log& log);
// Finds the files of several names, and logs nothing.
std::vector<Path> find_data_files(const std::vector<std::string>& names, Use use);

// Whether `name` has the form "org/name[:config][:split]" and is no path on the disk.
bool is_hub_dataset(const std::string& name);

}  // namespace zerotrain
