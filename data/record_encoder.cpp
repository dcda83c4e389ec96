#include "data/record_encoder.h"

#include <algorithm>
#include <utility>

#include "data/chat/chat_encoder.h"
#include "data/token_lists.h"
#include "data/unicode.h"
#include "zerotrain/tokens.h"

namespace zerotrain {
namespace {

// A number is how a spreadsheet saves the answer "42".
std::optional<std::string> text_field(const Json& record, std::string_view name) {
  const Json* value = field(record, name);
  if (value == nullptr || !(value->is_string() || value->is_number())) return std::nullopt;
  return value->is_string() ? value->get<std::string>() : value->dump();
}

void check_is_text(const Record& record, const std::string& file) {
  const size_t invalid = std::min(first_invalid_utf8(record.bytes).value_or(std::string::npos),
                                  record.bytes.find('\0'));
  if (invalid == std::string::npos) return;
  throw InputError(
      "{}, line {}: this is not UTF-8 text. Save the file as UTF-8", file,
      record.line + std::ranges::count(std::string_view(record.bytes).substr(0, invalid), '\n'));
}

EncodedRecord as_text(TokenIds ids) { return {EncodedRecord::Shape::kText, {{std::move(ids)}}}; }

void refuse_preferences(const Json& record) {
  for (const char* name :
       {"chosen", "rejected", "rejected_response", "rejected_messages", "non_preferred_output"}) {
    if (field(record, name) == nullptr) continue;
    throw InputError(
        "this is preference data (it has \"{}\"), and zerotrain trains only on answers that are "
        "to be imitated. Make the preferred answer the record's last turn or its \"completion\", "
        "and remove the others",
        name);
  }
}

// As KTO's data has them. Beside a "text", a label is its class.
void refuse_bad_answer(const Json& record) {
  for (const char* name : {"label", "kto_tag", "weight"}) {
    const Json* label = field(record, name);
    if (label == nullptr || (*label != 0 && lowercase(as_typed(*label)) != "false")) continue;
    throw InputError(
        "its \"{}\" is {}, which marks a bad answer, and training would teach it. Keep only the "
        "records where it is true, or remove the field if it means something else",
        name, excerpt(*label));
  }
}

}  // namespace

EncodedRecord RecordEncoder::encode(const Record& record, const std::string& file) {
  if (record.kind == Record::Kind::kIds) return as_text(record.ids);
  check_is_text(record, file);
  const bool is_json = record.kind == Record::Kind::kJson;
  const Json json = is_json ? parse_json(record.bytes, {file, record.line}) : Json();
  try {
    return is_json ? encode_json(json, record.bytes)
                   : as_text(encode_text(record.bytes, record.first, record.last));
  } catch (const InputError& error) {
    throw InputError("{}, line {}: {}", file, record.line, error.what());
  }
}

EncodedRecord RecordEncoder::encode_json(const Json& record, std::string_view text) {
  refuse_preferences(record);
  if (field(record, "input_ids") != nullptr) {
    // A label that is a number is the ids' class.
    if (const Json* label = field(record, "label"); label != nullptr && label->is_boolean())
      refuse_bad_answer(record);
    return encode_token_lists(record, options_.vocabulary);
  }
  const Json* prompt = field(record, "prompt");
  if (field(record, "messages") != nullptr || field(record, "conversations") != nullptr ||
      field(record, "instruction") != nullptr || (prompt != nullptr && prompt->is_array())) {
    refuse_bad_answer(record);
    return encode_messages(text);
  }
  const std::optional<std::string> question = text_field(record, "prompt");
  if (const std::optional<std::string> completion = text_field(record, "completion");
      question && completion) {
    refuse_bad_answer(record);
    if (!text_field(record, "system").value_or("").empty()) {
      throw InputError(
          "a \"prompt\" that is a string goes through no template, so its \"system\" has no "
          "place. Write the record as \"messages\", or put that text in the prompt");
    }
    return encode_completion(*question, *completion);
  }
  if (const std::optional<std::string> whole = text_field(record, "text"))
    return as_text(encode_text(*whole));
  throw InputError(
      R"(expected a record with a "text" string, "messages", "conversations", "prompt" and "completion", "instruction" and "output", or "input_ids", but found {})",
      excerpt(record));
}

// From the text again, since a template needs a record's keys in their order.
EncodedRecord RecordEncoder::encode_messages(std::string_view text) {
  const Conversation chat = conversation_in(jinja::Value::from_json(text)).value();
  const ChatTemplate& format = chat_template();
  EncodedRecord encoded = encode_chat(chat, format, tokenizer(), eos_id());
  for (const LabelledTokens& sample : encoded.sequences) {
    for (const int32_t id : sample.tokens)
      check_token_id(id, "the tokenised chat", options_.vocabulary);
  }
  return encoded;
}

// A token that reaches into the completion belongs to it.
EncodedRecord RecordEncoder::encode_completion(const std::string& prompt,
                                               const std::string& completion) {
  const TokenIds tokens = encode_text(prompt + completion);
  const TokenIds of_prompt = tokenizer().encode_part(prompt, /*first=*/true, /*last=*/false);
  TokenIds labels = tokens;
  std::fill(labels.begin(), std::ranges::mismatch(labels, of_prompt).in1, kIgnoredLabel);
  return {.sequences = {{tokens, labels}}};
}

// A text ends with the end-of-text token, or the model would unlearn how to stop.
TokenIds RecordEncoder::encode_text(std::string_view text, bool first, bool last) {
  TokenIds ids = tokenizer().encode_part(text, first, last);
  const std::optional<int32_t> eos = eos_id();
  if (last && eos && (ids.empty() || ids.back() != *eos)) ids.push_back(*eos);
  for (const int32_t id : ids) check_token_id(id, "the tokenised text", options_.vocabulary);
  return ids;
}

const Tokenizer& RecordEncoder::tokenizer() {
  const std::scoped_lock lock(mutex_);
  if (!tokenizer_) tokenizer_ = Tokenizer::from_files(options_.model_files);
  return *tokenizer_;
}

const ChatTemplate& RecordEncoder::chat_template() {
  const std::scoped_lock lock(mutex_);
  if (!chat_template_) chat_template_.emplace(options_);
  return *chat_template_;
}

std::optional<int32_t> RecordEncoder::eos_id() {
  const std::optional<int32_t> own = tokenizer().eos_id();
  return own ? own : options_.eos_id;
}

}  // namespace zerotrain
