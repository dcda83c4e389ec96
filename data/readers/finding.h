// Which files a name, a glob, a folder or a dataset's listing stands for.
#pragma once

#include "core/json.h"

namespace zerotrain {

// What is taken of a dataset that has several splits, unless one is named.
enum class Use : uint8_t { kTraining, kHeldOut };

// A file is itself, and a folder its data. Another name is a glob, whose matches come in the order
// of their names. Throws InputError.
std::vector<Path> find_data_files(const std::vector<std::string>& names, Use use);

// As "org/name[:config][:split]", where nothing of that name is on the disk.
bool is_hub_dataset(const std::string& name);

// The files of `listing` that `datasets` would load. `card` is the YAML at the top of its README,
// and `choices` are none, a config, a split, or both. Throws InputError.
std::vector<std::string> files_of_dataset(const std::string& name,
                                          const std::vector<std::string>& listing, const Json& card,
                                          std::vector<std::string> choices, Use use);

}  // namespace zerotrain
