#include "data/encoding/prompts.h"

#include "data/encoding/token_lists.h"
#include "data/readers/json_text.h"
#include "text/chat/turn_text.h"
#include "text/unicode.h"
#include "zerotrain/tokens.h"

namespace zerotrain {
namespace {

std::string without_other_chats(std::string_view record) {
  std::vector<std::string> members;
  for (const auto& [name, text] : members_of(record)) {
    if (lowercase(name) != "messages" && lowercase(name) != "conversations")
      members.push_back(formatted("{}:{}", Json(name).dump(), text));
  }
  return formatted("{{{}}}", join(members));
}

}  // namespace

EncodedRecord as_record(const EncodedPrompt& prompt) {
  EncodedRecord record{EncodedRecord::Shape::kPrompt,
                       {{prompt.ids, TokenIds(prompt.ids.size(), kIgnoredLabel)}}};
  record.is_chat = prompt.is_chat;
  for (const auto& [name, text] : prompt.columns) record.columns.push_back(name);
  Json::to_cbor({prompt.is_chat, prompt.reference ? Json(*prompt.reference) : Json(), prompt.given,
                 prompt.columns},
                record.attachment);
  return record;
}

EncodedPrompt prompt_at(const Dataset& prompts, int64_t index) {
  const std::span tokens = prompts[index].front().tokens;
  const Json rest = Json::from_cbor(prompts.attachment_of(index));
  EncodedPrompt prompt{.ids = {tokens.begin(), tokens.end()}, .is_chat = rest[0], .given = rest[2]};
  if (!rest[1].is_null()) prompt.reference = rest[1].get<std::string>();
  rest[3].get_to(prompt.columns);
  return prompt;
}

Json messages_of(const Conversation& chat) {
  Json messages = Json::array();
  for (const Turn& turn : chat.turns)
    messages.push_back({{"role", turn.role}, {"content", turn.content}});
  return messages;
}

std::optional<Conversation> chat_to_answer(const RecordFields& fields,
                                           const std::optional<std::string>& text,
                                           const PromptOptions& how,
                                           std::optional<std::string>& reference) {
  const Json& record = fields.values;
  if (!record.is_object()) return std::nullopt;
  const auto has = [&](const char* name) { return field(record, name) != nullptr; };
  // The fields stay text, since a template needs their keys in the original order.
  const bool prompt_has_turns = has("prompt") && record["prompt"].is_array();
  std::string completed = prompt_has_turns ? without_other_chats(fields.text) : fields.text;
  const auto add = [&](const char* name, const Json& value) {
    completed.insert(1, formatted("\"{}\":{}{}", name, value.dump(), completed == "{}" ? "" : ","));
  };
  const bool has_turns = prompt_has_turns || has("messages") || has("conversations");
  if (text && how.as_chat && !has_turns && !has("instruction"))
    add("messages", Json::array({{{"role", "user"}, {"content", *text}}}));
  if (prompt_has_turns && !has("completion")) add("completion", "");
  if (!has("output") && !has("response")) add("output", "");
  if (how.system && has("system") && record["system"] != *how.system)
    throw InputError("it has a \"system\" field that differs from --system. Keep one");
  if (how.system && !has("system")) add("system", *how.system);
  std::optional<Conversation> chat = conversation_in(jinja::Value::from_json(completed));
  if (!chat) return chat;

  std::vector<Turn>& turns = chat->turns;
  // Many datasets repeat a chat's first question as its "prompt".
  if (has_turns && has("prompt") && record["prompt"].is_string() &&
      std::ranges::none_of(turns, [&](const Turn& turn) {
        return trimmed(turn.content) == trimmed(record["prompt"].get_ref<const std::string&>());
      }))
    throw InputError(
        "it has a chat, and a \"prompt\" that is none of its turns. Say which to answer, as in "
        "--columns prompt=prompt or --columns messages=messages");
  if (turns.back().is_assistant() && !turns.back().content.empty())
    reference = turns.back().content;
  if (prompt_has_turns) {
    turns.erase(std::ranges::find(turns, true, &Turn::trained), turns.end());
    if (!turns.empty() && turns.back().is_assistant())
      throw InputError("its prompt ends with the assistant's turn. End it with the turn to answer");
  }
  while (!turns.empty() && turns.back().is_assistant()) turns.pop_back();
  if (std::ranges::all_of(turns, [](const Turn& turn) {
        return turn.is_instruction() || trimmed(turn.content).empty();
      }))
    throw InputError("it has no question to answer. Add a user's turn, or remove the record");
  return chat;
}

TokenIds prompt_of_lists(const EncodedRecord& record) {
  if (record.sequences.size() != 1)
    throw InputError("its \"input_ids\" must hold one sequence. Give each prompt a record");
  const auto& [tokens, labels] = record.sequences.front();
  const auto is_target = [](int32_t label) { return label != kIgnoredLabel; };
  const auto masked = std::ranges::find_if(labels, is_target) - labels.begin();
  return masked == 0 ? tokens : TokenIds(tokens.begin(), tokens.begin() + masked);
}

std::optional<std::string> answer_column(const Json& parsed) {
  for (const char* name : {"answer", "solution"}) {
    const Json* value = field(parsed, name);
    if (value != nullptr && value->is_primitive())
      return value->is_string() ? value->get<std::string>() : value->dump();
  }
  return std::nullopt;
}

// Valid JSON has line breaks only between its tokens.
ColumnTexts columns_of(const Record& record) {
  ColumnTexts columns;
  for (const auto& [name, text] : members_of(record.bytes)) {
    std::erase_if(columns.emplace_back(name, trimmed(text)).second,
                  [](char letter) { return letter == '\n' || letter == '\r'; });
  }
  for (const auto& [name, text] : record.table->partition) {
    if (std::ranges::count(columns, name, &ColumnTexts::value_type::first) == 0)
      columns.emplace_back(name, indented(text));
  }
  return columns;
}

}  // namespace zerotrain
