#include "text/chat/conversation.h"

#include <string>
#include <utility>

#include "text/chat/turn_text.h"

namespace zerotrain {
namespace {

using jinja::Entries;
using jinja::Value;

void add_turn(Conversation& chat, const char* role, const std::string& content) {
  chat.turns.push_back(read_turn(Entries{{"role", role}, {"content", content}}));
}

void add_turns(Conversation& chat, const Value& messages, std::string_view key) {
  for (const Value& message : list_in(messages, key)) {
    Turn turn = read_turn(message);
    if (!turn.is_instruction() || !turn.null_content) chat.turns.push_back(std::move(turn));
  }
}

void add_prompt_and_completion(Conversation& chat, const Value& record) {
  add_turns(chat, record.find("prompt"), "prompt");
  for (Turn& turn : chat.turns) turn.trained = false;
  const Value completion = record.find("completion");
  if (completion.string() != nullptr) return add_turn(chat, "assistant", *completion.string());
  if (!completion.defined())
    throw InputError(
        "it has a \"prompt\" and no \"completion\". Add one, or let the model write it, with "
        "--objective grpo or with --on-policy");
  add_turns(chat, completion, "completion");
}

void add_alpaca_turns(Conversation& chat, const Value& record) {
  if (record.find("history").truthy()) {
    const Value history = record.find("history");
    for (const Value& pair : list_in(history, "history")) {
      if (list_in(pair, "history").size() != 2)
        throw InputError("each item of \"history\" must be a question and an answer");
      add_turn(chat, "user", text_in((*pair.list())[0], "history"));
      add_turn(chat, "assistant", text_in((*pair.list())[1], "history"));
    }
  }
  std::string question = text_in(record.find("instruction"), "instruction");
  const Value input = first_of(record, {"input", "context"});
  if (input.defined() && input != Value("")) question += "\n" + text_in(input, "input");
  add_turn(chat, "user", question);
  add_turn(chat, "assistant", text_in(first_of(record, {"output", "response"}), "output"));
}

void refuse_media(const Value& record) {
  for (const char* key : {"image", "images", "video", "videos", "audio", "audios"}) {
    if (!record.find(key).truthy()) continue;
    throw InputError(
        "this chat has \"{}\", and zerotrain trains on text alone. Remove the record, or the "
        "field if the answers do not depend on it",
        key);
  }
}

void refuse_masks(const Value& record) {
  for (const char* key : {"loss_mask", "loss_masks", "loss_weights", "train_mask"}) {
    if (record.find(key).list() == nullptr) continue;
    throw InputError(
        "this chat has a list \"{}\", which does not say which turn each entry is for. Give each "
        "answer that is not to be trained a \"weight\" of 0, and remove the list",
        key);
  }
}

void add_system_turn(Conversation& chat, const std::string& text) {
  const Turn& first = chat.turns.front();
  if (!first.is_instruction()) {
    chat.turns.insert(chat.turns.begin(), {.role = "system", .content = text});
  } else if (trimmed(first.content) != trimmed(text)) {
    throw InputError("this chat has a \"system\" field, and a system turn that differs. Keep one");
  }
}

jinja::List tools_in(const Value& record) {
  const Value tools = first_of(record, {"tools", "functions"});
  return tools.truthy() ? list_in(unquoted(tools, "tools"), "tools") : jinja::List();
}

// Null variables are dropped, because a table has null for those that only other rows set.
Entries variables_in(const Value& record) {
  constexpr const char* kKey = "chat_template_kwargs";
  if (!record.find(kKey).truthy()) return {};
  const Value given = unquoted(record.find(kKey), kKey);
  if (given.entries() == nullptr)
    throw InputError("\"{}\" must be an object, not {}", kKey, given.description());
  Entries variables = *given.entries();
  std::erase_if(variables, [](const auto& entry) { return entry.second.is_none(); });
  return variables;
}

}  // namespace

std::optional<Conversation> conversation_in(const Value& record) {
  const Value fields = tidied(record);
  Conversation chat;
  if (const Value messages = first_of(fields, {"messages", "conversations"}); messages.defined()) {
    add_turns(chat, messages, fields.find("messages").defined() ? "messages" : "conversations");
    const Value completion = fields.find("completion");
    if (completion.string() != nullptr && !chat.turns.empty() && !chat.turns.back().is_assistant())
      add_turn(chat, "assistant", *completion.string());
  } else if (fields.find("prompt").list() != nullptr) {
    add_prompt_and_completion(chat, fields);
  } else if (fields.find("instruction").defined()) {
    add_alpaca_turns(chat, fields);
  } else {
    return std::nullopt;
  }
  refuse_media(fields);
  if (chat.turns.empty()) throw InputError("this chat has no messages");
  refuse_masks(fields);
  if (fields.find("system").truthy())
    add_system_turn(chat, text_in(fields.find("system"), "system"));
  chat.tools = tools_in(fields);
  chat.variables = variables_in(fields);
  return chat;
}

}  // namespace zerotrain
