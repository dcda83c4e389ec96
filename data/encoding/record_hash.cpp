#include "data/encoding/record_hash.h"

#include <algorithm>

#include "core/checksum.h"
#include "data/encoding/token_lists.h"
#include "data/readers/columns.h"

namespace zerotrain {
namespace {

void add_content(Checksum& checksum, const Json& value) {
  if (!value.is_structured()) {
    checksum.add(as_typed(value)).add("\0", 1);
    return;
  }
  for (const auto& [key, part] : value.items()) {
    if (!part.is_null()) add_content(checksum.add(key), part);
  }
}

uint64_t hash_of(const Json& content) {
  Checksum checksum;
  add_content(checksum, content);
  return std::stoull(checksum.hex(), nullptr, 16);
}

// From a chat only the user's turns are taken, since some forms end it with the chosen answer.
void add_questions(Json& questions, const Json& value) {
  if (const Json* messages = field(value, "messages")) return add_questions(questions, *messages);
  if (!value.is_array()) return questions.push_back(value);
  for (const Json& item : value) {
    const Json* role = field(item, field(item, "role") != nullptr ? "role" : "from");
    const std::string speaker = role != nullptr ? lowercase(as_typed(*role)) : "user";
    if (speaker == "user" || speaker == "human") questions.push_back(item);
  }
}

// Finds the prompt of a pair that has it only as the common start of both answers. The answers may
// open with the same words too, so a text is shortened to where a prompt is likely to end.
Json common_start(const Json& chosen, const Json& rejected) {
  if (chosen.is_array() && rejected.is_array())
    return Json(chosen.begin(), std::ranges::mismatch(chosen, rejected).in1);
  const std::string first = as_typed(chosen);
  const std::string second = as_typed(rejected);
  const std::string common(first.begin(), std::ranges::mismatch(first, second).in1);
  return common.substr(0, common.find_last_of(":?\n"));
}

}  // namespace

uint64_t hash_of_content(const Json& fields) {
  Json content = Json::object();
  for (const auto& [key, value] : fields.items()) {
    if (holds_content(key) && value != Json("")) content[key] = value;
  }
  return hash_of(content);
}

uint64_t hash_of_tokens(std::span<const int32_t> tokens) {
  return std::stoull(Checksum().add(tokens.data(), tokens.size_bytes()).hex(), nullptr, 16);
}

uint64_t hash_of_prompt(const Json& fields) {
  Json questions = Json::array();
  for (const char* name :
       {"prompt_ids", "prompt", "instruction", "input", "context", "messages", "conversations"}) {
    if (const Json* value = field(fields, name)) add_questions(questions, *value);
  }
  const Json* chosen = field(fields, "chosen");
  const Json* rejected = field(fields, "rejected");
  if (questions.empty() && chosen != nullptr && rejected != nullptr)
    add_questions(questions, common_start(*chosen, *rejected));
  return hash_of(questions);
}

}  // namespace zerotrain
