// Merges a tokenizer's files into one description, in the form of tokenizer.json.
#pragma once

#include "text/companion_files.h"

namespace zerotrain {

// The description includes the tokens that the settings list, and `files.new_tokens`. Throws
// InputError.
Json describe_tokenizer(const CompanionFiles& files);

// Returns one more than the tokenizer's greatest id.
int64_t size_of_tokenizer(const Json& description);

// Each token's text, by its id.
std::map<int64_t, std::string> tokens_of(const Json& description);

// The contents of the files that the new tokens and the new end-of-text token change, by name.
std::map<std::string, std::string> files_with_new_tokens(const CompanionFiles& files);

}  // namespace zerotrain
