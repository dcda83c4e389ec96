#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "text/chat/chat_template.h"

namespace zerotrain {

// What happens to a chat, a completion or a list of ids that is longer than `max_length`.
enum class TooLong : uint8_t { kRefuse, kCut, kDrop };

// Which tokens of a chat or a completion are targets.
enum class TrainOn : uint8_t {
  kAnswers,
  kWholeChats,  // all of a chat, unless it is divided into a prompt and a completion, or has marks
  kAll,
};

// Maps a record's standard field to the user's column for it. An empty name leaves the field out.
using Columns = std::map<std::string, std::string>;

// Selects the records whose hashes, scaled to [0, 1), lie in [from, to).
struct Selection {
  double from = 0;
  double to = 1;

  bool has(uint64_t hash) const {
    const double place = static_cast<double>(hash >> 11) * 0x1p-53;
    return place >= from && place < to;
  }
  bool has_all() const { return from == 0 && to == 1; }
};

struct EncodedPrompt;

struct PromptOptions {
  bool as_chat = false;  // a prompt that is text is a user's message
  std::optional<std::string> system;
  // It may throw InputError, which makes the record a bad one. Several threads call it at once.
  std::function<void(const EncodedPrompt& prompt)> check;
};

// Every setting that decides which samples the data files give.
struct DataOptions {
  CompanionFiles model_files;  // the tokenizer is read only if there is text
  int64_t vocabulary = 0;
  int64_t seq_len = 0;         // the length to which texts are split and packs are filled
  int64_t max_length = 0;      // the limit for samples that are not plain text
  bool may_be_longer = false;  // the model accepts more than max_length tokens
  TooLong too_long = TooLong::kRefuse;
  bool cuts_texts = false;  // a record's text goes by `too_long` too, instead of being split
  TrainOn train_on = TrainOn::kAnswers;
  std::optional<int32_t> eos_id;             // used if the tokenizer's own files name none
  std::optional<std::string> chat_template;  // replaces the model's own template
  std::string template_variables = "{}";     // a JSON object
  std::optional<std::string> token_dtype;    // the NumPy dtype of .bin files
  bool packing = false;
  int64_t clock = 0;  // the current time for chat templates, in Unix seconds
  Columns columns;
  bool columns_are_optional = false;  // a record may use the standard names instead of `columns`
  bool skips_bad_records = false;
  Selection selection;
  bool pairs = false;  // each sample is a chosen sequence and a rejected one
  // If set, the records are to be answered, so they keep all columns and need no answer.
  std::optional<PromptOptions> prompts;

  ChatTemplateOptions for_chat_template() const {
    return {model_files, chat_template, template_variables, clock};
  }
};

}  // namespace zerotrain
