// Which files on the disk a name, a glob or a folder stands for.
#pragma once

#include "data/readers/splits.h"

namespace zerotrain {

// A file is itself, and "folder[:config][:split]" is a split of its data. Another name is a glob,
// whose matches come in the order of their names. The log is told of the files that are passed
// over. Throws InputError.
std::vector<Path> find_data_files(const std::string& name, Use use, Log& log);
// The files of several names, in silence.
std::vector<Path> find_data_files(const std::vector<std::string>& names, Use use);

// As "org/name[:config][:split]", where nothing of that name is on the disk.
bool is_hub_dataset(const std::string& name);

}  // namespace zerotrain
