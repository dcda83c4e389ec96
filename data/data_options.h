#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "text/chat/chat_template.h"

namespace zerotrain {

// What becomes of a chat, a completion or a list of ids that is longer than a sample may be.
enum class TooLong : uint8_t { kRefuse, kCut, kDrop };

// For each field of a record, the user's name for it; empty if the field is to be left out.
using Columns = std::map<std::string, std::string>;

// The records whose hashes lie in a part of [0, 1).
struct Selection {
  double from = 0;
  double to = 1;

  bool has(uint64_t hash) const {
    const double place = static_cast<double>(hash >> 11) * 0x1p-53;
    return place >= from && place < to;
  }
  bool has_all() const { return from == 0 && to == 1; }
};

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
  Columns columns;
  bool columns_are_optional = false;  // a record may have the standard names in their place
  bool skips_bad_records = false;
  Selection selection;
  bool pairs = false;  // each sample is a chosen sequence and a rejected one

  ChatTemplateOptions for_chat_template() const {
    return {model_files, chat_template, template_variables, clock};
  }
};

}  // namespace zerotrain
