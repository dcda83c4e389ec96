// Files of token ids: .bin, with or without llm.c's header, and NumPy's .npy.
#pragma once

#include <string>
#include <vector>

#include "data/readers/records.h"

namespace zerotrain {

// The values that --token-dtype accepts.
std::vector<std::string> token_dtype_names();

// Every id is checked, and so is the file's length against its header. Throws InputError.
void read_token_ids(InputFile& file, const DataOptions& options, const RecordSink& sink);

}  // namespace zerotrain
