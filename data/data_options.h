#pragma once

#include <optional>

#include "core/file.h"

namespace zerotrain {

// All that decides which samples some files give.
struct DataOptions {
  Path model_folder;  // its tokenizer is read only if there is text
  int64_t vocabulary = 0;
  int64_t max_length = 0;
  std::optional<int32_t> eos_id;             // used if the tokenizer's own files name none
  std::optional<std::string> chat_template;  // in place of the model's own
  bool packing = false;
  int64_t clock = 0;  // what a template takes for the time, in Unix seconds
};

}  // namespace zerotrain
