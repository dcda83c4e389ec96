// From users' data files to a Dataset.
#pragma once

#include "core/file.h"
#include "core/log.h"
#include "data/dataset.h"

namespace zerotrain {

struct DataOptions {
  Path model_folder;  // its tokenizer is read only if there is text
  int64_t vocabulary = 0;
  int64_t max_length = 0;
  std::optional<int32_t> eos_id;             // used if the tokenizer's own files name none
  std::optional<std::string> chat_template;  // in place of the model's own
};

struct TokenizedData {
  Dataset samples;
  std::optional<int32_t> end_of_turn;  // if there are chats: the token that their answers end with
};

// Reads JSON Lines, JSON arrays and plain text. Throws InputError with the file and line, also if
// no token is left to train on.
TokenizedData read_dataset(const std::vector<Path>& files, const DataOptions& options, Log& log);

}  // namespace zerotrain
