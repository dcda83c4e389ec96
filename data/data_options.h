#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "data/companion_files.h"

namespace zerotrain {

// What becomes of a chat, a completion or a list of ids that is longer than a sample may be.
enum class TooLong : uint8_t { kRefuse, kCut, kDrop };

// All that decides which samples some files give.
struct DataOptions {
  CompanionFiles model_files;  // the tokenizer is read only if there is text
  int64_t vocabulary = 0;
  int64_t window = 0;          // the length to which texts are split and packs are filled
  int64_t max_length = 0;      // of all other samples
  bool may_be_longer = false;  // the model would take more than that
  TooLong too_long = TooLong::kRefuse;
  std::optional<int32_t> eos_id;             // used if the tokenizer's own files name none
  std::optional<std::string> chat_template;  // in place of the model's own
  std::string template_variables = "{}";     // as JSON
  std::optional<std::string> token_dtype;    // of .bin files, by NumPy's name
  bool packing = false;
  int64_t clock = 0;  // what a template takes for the time, in Unix seconds
};

}  // namespace zerotrain
