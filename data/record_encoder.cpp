#include "data/record_encoder.h"

#include <cmath>
#include <cstring>

#include "data/unicode.h"
#include "models/token_batch.h"

namespace zerotrain {
namespace {

// A field that is present, in any letter case, and not null.
const Json* field(const Json& record, std::string_view name) {
  for (auto entry = record.begin(); record.is_object() && entry != record.end(); ++entry) {
    if (!entry->is_null() && lowercase(entry.key()) == name) return &*entry;
  }
  return nullptr;
}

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

EncodedRecord all_trained(const TokenIds& ids) { return {{ids, ids}}; }

template <class Id>
std::vector<Id> ids_in(const std::string& bytes) {
  std::vector<Id> ids(bytes.size() / sizeof(Id));
  std::ranges::copy(bytes, reinterpret_cast<char*>(ids.data()));
  return ids;
}

}  // namespace

EncodedRecord RecordEncoder::encode(const Record& record, const std::string& file) {
  const bool binary = record.kind == Record::Kind::kIds16 || record.kind == Record::Kind::kIds32;
  if (!binary) check_is_text(record, file);
  const Json json =
      record.kind == Record::Kind::kJson ? parse_json(record.bytes, {file, record.line}) : Json();
  const auto checked = [&](const auto& ids) {
    const std::string source = formatted("the {}-bit ids", 8 * sizeof ids[0]);
    for (const auto id : ids) check_id(id, source);
    return all_trained({ids.begin(), ids.end()});
  };
  try {
    if (record.kind == Record::Kind::kIds16) return checked(ids_in<uint16_t>(record.bytes));
    if (record.kind == Record::Kind::kIds32) return checked(ids_in<uint32_t>(record.bytes));
    if (record.kind == Record::Kind::kText)
      return all_trained(encode_text(record.bytes, record.first, record.last));
    return encode_json(json, record.bytes);
  } catch (const InputError& error) {
    throw InputError("{}, {} {}: {}", file, binary ? "from token" : "line", record.line,
                     error.what());
  }
}

EncodedRecord RecordEncoder::encode_json(const Json& record, std::string_view text) {
  if (const Json* ids = field(record, "input_ids")) return encode_token_lists(record, *ids);
  const Json* prompt = field(record, "prompt");
  if (field(record, "messages") != nullptr || field(record, "conversations") != nullptr ||
      field(record, "instruction") != nullptr || (prompt != nullptr && prompt->is_array())) {
    return encode_chat(text);
  }
  const std::optional<std::string> question = text_field(record, "prompt");
  if (const std::optional<std::string> completion = text_field(record, "completion");
      question && completion) {
    // A token that reaches into the completion belongs to it.
    EncodedRecord encoded = all_trained(encode_text(*question + *completion));
    const TokenIds of_prompt = tokenizer().encode(*question);
    std::fill(encoded.labels.begin(), std::ranges::mismatch(encoded.labels, of_prompt).in1,
              kIgnoredLabel);
    return encoded;
  }
  if (const std::optional<std::string> whole = text_field(record, "text"))
    return all_trained(encode_text(*whole));
  throw InputError(
      R"(expected a record with a "text" string, "messages", "conversations", "prompt" and "completion", "instruction" and "output", or "input_ids", but found {})",
      excerpt(record));
}

// From the text again, since a template needs a record's keys in their order.
EncodedRecord RecordEncoder::encode_chat(std::string_view text) {
  const Conversation chat = conversation_in(jinja::Value::from_json(text)).value();
  EncodedRecord encoded{chat_template().encode(chat, tokenizer())};
  encoded.dated = chat_template().reads_clock();
  if (const std::optional<int32_t> eos = eos_id();
      eos && chat.turns.back().trained && !encoded.end_of_turn) {
    // Or the model would never learn to stop. What the template wrote last leads up to it.
    for (size_t i = encoded.labels.size(); i > 0 && encoded.labels[i - 1] == kIgnoredLabel; --i)
      encoded.labels[i - 1] = encoded.tokens[i - 1];
    encoded.tokens.push_back(*eos);
    encoded.labels.push_back(*eos);
    encoded.end_of_turn = eos;
    encoded.closed_by_us = true;
  }
  for (const int32_t id : encoded.tokens) check_id(id, "the tokenised chat");
  return encoded;
}

EncodedRecord RecordEncoder::encode_token_lists(const Json& record, const Json& input_ids) const {
  const TokenIds tokens = token_list(input_ids, "input_ids");
  const auto parallel_list = [&](const char* name, const TokenIds& fallback) {
    const Json* given = field(record, name);
    TokenIds values = given != nullptr ? token_list(*given, name) : fallback;
    if (values.size() != tokens.size()) {
      throw InputError("\"{}\" has {} entries and \"input_ids\" has {}; they must be equally long",
                       name, values.size(), tokens.size());
    }
    return values;
  };
  const TokenIds labels = parallel_list("labels", tokens);
  // Padding is dropped, since samples are never padded here.
  const TokenIds attended = parallel_list("attention_mask", TokenIds(tokens.size(), 1));
  EncodedRecord encoded;
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (attended[i] == 0) continue;
    encoded.tokens.push_back(tokens[i]);
    encoded.labels.push_back(labels[i]);
  }
  return encoded;
}

// A text ends with the end-of-text token, or the model would unlearn how to stop.
TokenIds RecordEncoder::encode_text(std::string_view text, bool first, bool last) {
  TokenIds ids = tokenizer().encode_part(text, first, last);
  const std::optional<int32_t> eos = eos_id();
  if (last && eos && (ids.empty() || ids.back() != *eos)) ids.push_back(*eos);
  for (const int32_t id : ids) check_id(id, "the tokenised text");
  return ids;
}

TokenIds RecordEncoder::token_list(const Json& list, std::string_view name) const {
  if (!list.is_array())
    throw InputError("\"{}\" must be a list of integers, not {}", name, excerpt(list));
  TokenIds ids;
  for (const Json& value : list) {
    if (!value.is_number() || value != std::floor(value.get<double>()))
      throw InputError("\"{}\" must be a list of integers, but holds {}", name, excerpt(value));
    if (name != "labels" || value != kIgnoredLabel) check_id(value.get<double>(), name);
    ids.push_back(value);
  }
  return ids;
}

void RecordEncoder::check_id(double id, std::string_view source) const {
  if (id >= 0 && id < static_cast<double>(options_.vocabulary)) return;
  throw InputError(
      "the token id {} in {} is outside the model's vocabulary of {} (ids 0 to {}). Tokenise with "
      "this model's tokenizer",
      id, source, options_.vocabulary, options_.vocabulary - 1);
}

const Tokenizer& RecordEncoder::tokenizer() {
  const std::scoped_lock lock(mutex_);
  if (!tokenizer_) tokenizer_ = Tokenizer::from_folder(options_.model_folder);
  return *tokenizer_;
}

const ChatTemplate& RecordEncoder::chat_template() {
  const std::scoped_lock lock(mutex_);
  if (!chat_template_)
    chat_template_.emplace(options_.model_folder, options_.chat_template, options_.clock);
  return *chat_template_;
}

std::optional<int32_t> RecordEncoder::eos_id() {
  const std::optional<int32_t> own = tokenizer().eos_id();
  return own ? own : options_.eos_id;
}

}  // namespace zerotrain
