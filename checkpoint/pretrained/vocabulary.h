// Giving a stored model more tokens.
#pragma once

#include "checkpoint/pretrained/stored_model.h"

namespace zerotrain {

// Each table with a row for every token gets at least `ids.end` of them. Those that it lacked are
// the mean of the old, and so are the embedding's and the head's rows of `ids`.
void grow_vocabulary(StoredModel& model, Range ids);

// Adds special tokens to its tokenizer, and rows for them. Throws InputError.
void add_tokens(StoredModel& model, const std::vector<std::string>& tokens, Log& log);

// The vocabulary that its tokenizer needs, if that was extended and the weights were not.
std::optional<int64_t> vocabulary_of_extended_tokenizer(const CompanionFiles& files,
                                                        int64_t vocabulary);

// Gives the model the embedding and the head that its adapter has, in their size. Throws InputError
// if that leaves a tensor of another size.
void take_tables_of_adapter(StoredModel& model);

}  // namespace zerotrain
