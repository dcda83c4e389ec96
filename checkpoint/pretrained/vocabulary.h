// Giving a stored model more tokens.
#pragma once

#include "checkpoint/pretrained/stored_model.h"

namespace zerotrain {

// Grows each table that has a row for every token to at least `ids.end` rows. New rows start as the
// mean of the old rows, and so do the embedding's and the head's rows for `ids`.
void grow_vocabulary(StoredModel& model, Range ids);

// Adds special tokens to the model's tokenizer, and rows for them. Throws InputError.
void add_tokens(StoredModel& model, const std::vector<std::string>& tokens, Log& log);

// The vocabulary that the tokenizer needs, if it was extended and the weights were not.
std::optional<int64_t> vocabulary_of_extended_tokenizer(const CompanionFiles& files,
                                                        int64_t vocabulary);

// Gives the model the embedding and the head that its adapter saved, with their vocabulary. Throws
// InputError if another tensor then has the wrong shape.
void take_tables_of_adapter(StoredModel& model);

}  // namespace zerotrain
