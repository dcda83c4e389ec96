#include "data/encoding/record_encoder.h"

#include <algorithm>
#include <utility>

#include "core/regex.h"
#include "data/encoding/chat_encoder.h"
#include "data/encoding/chat_pairs.h"
#include "data/encoding/record_hash.h"
#include "data/encoding/token_lists.h"
#include "data/readers/fields.h"
#include "data/readers/json_text.h"
#include "text/chat/turn_text.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"
#include "zerotrain/tokens.h"

namespace zerotrain {
namespace {

// Two answers may start with the same short word by chance.
bool share_a_prompt(std::string_view chosen, std::string_view rejected) {
  constexpr size_t kLongWord = 8;
  const std::string_view start =
      trimmed({chosen.begin(), std::ranges::mismatch(chosen, rejected).in1});
  return start.size() >= kLongWord || start.find_first_of(" \n:?=") != std::string_view::npos;
}

// One blank turn among others may be meant, as after a tool's result.
void refuse_blank_turns(const Conversation& chat) {
  const auto all_are_blank = [&](bool (*is_of_kind)(const Turn&)) {
    return std::ranges::any_of(chat.turns, is_of_kind) &&
           std::ranges::all_of(chat.turns, [&](const Turn& turn) {
             return !is_of_kind(turn) || (trimmed(turn.content).empty() && turn.reasoning.empty() &&
                                          turn.tool_calls.empty());
           });
  };
  if (all_are_blank([](const Turn& turn) { return turn.trained; }))
    throw InputError("its answer is blank. Fill it in, or remove the record");
  if (all_are_blank([](const Turn& turn) { return !turn.is_assistant(); }))
    throw InputError("its question is blank. Fill it in, or remove the record");
}

// Accepts a number too, because a spreadsheet saves the answer "42" as one.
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

// Returns null for a record that is plain text.
Json parse_record(Record& record, const std::string& file) {
  check_is_text(record, file);
  if (record.kind != Record::Kind::kJson) return {};
  record.bytes = with_null_for_nan(std::move(record.bytes));
  return parse_json(record.bytes, {file, record.line});
}

// Returns `encode()`, and adds the record's place to its errors.
auto at_line(const Record& record, const std::string& file, const auto& encode) {
  try {
    return encode();
  } catch (const EncoderUnusable& error) {
    throw EncoderUnusable("{}, line {}: {}", file, record.line, error.what());
  } catch (const InputError& error) {
    throw InputError("{}, line {}: {}", file, record.line, error.what());
  }
}

EncodedRecord as_text(TokenIds ids, size_t start_tokens = 0) {
  return {EncodedRecord::Shape::kText, {{std::move(ids)}}, start_tokens};
}

void refuse_preferences(const Json& record) {
  for (const char* name : {"chosen", "rejected", "rejected_ids", "rejected_response",
                           "rejected_messages", "non_preferred_output"}) {
    if (field(record, name) == nullptr) continue;
    throw InputError(
        "this is preference data (it has \"{}\"). Add --objective dpo; or, to imitate the "
        "preferred answer, make it the record's last turn or its \"completion\", and remove the "
        "others",
        name);
  }
}

// Refuses a record that is labelled as a bad answer, as in KTO's data. This does not apply to a
// "text" record, whose label is a class.
void refuse_bad_answer(const Json& record) {
  for (const char* name : {"label", "kto_tag", "weight"}) {
    const Json* label = field(record, name);
    if (label == nullptr || !is_ascii_match(lowercase(as_typed(*label)), R"(false|-?0(\.0*)?)"))
      continue;
    throw InputError(
        "its \"{}\" is {}, which marks a bad answer, and training would teach it. Keep only the "
        "records where it is true, or remove the field if it means something else",
        name, excerpt(*label));
  }
}

void refuse_system_without_template(const Json& record) {
  if (!text_field(record, "system").value_or("").empty()) {
    throw InputError(
        "a \"prompt\" that is a string goes through no template, so its \"system\" has no "
        "place. Write the record as \"messages\", or put that text in the prompt");
  }
}

// The handler adds the record's columns and `example` to this error's message.
struct UnknownForm : InputError {
  UnknownForm(std::string_view forms, std::string_view columns_example)
      : InputError("expected a record with {}", forms), example(columns_example) {}

  std::string_view example;  // points to a string literal
};

[[noreturn]] void refuse_form(const Json& record, std::string_view forms,
                              std::string_view example) {
  if (!record.is_object())
    throw InputError("expected a record with {}, but found {}", forms, excerpt(record));
  throw UnknownForm(forms, example);
}

template <class Load>
void load_for_all_records(const Load& load) {
  try {
    load();
  } catch (const InputError& error) {
    throw EncoderUnusable("{}", error.what());
  }
}

void leave_out_common_start(std::vector<LabelledTokens>& pair) {
  const auto common = std::min<int64_t>(
      std::ranges::mismatch(pair[0].tokens, pair[1].tokens).in1 - pair[0].tokens.begin(),
      std::min(std::ssize(pair[0].tokens), std::ssize(pair[1].tokens)) - 1);
  for (LabelledTokens& side : pair) std::fill_n(side.labels.begin(), common, kIgnoredLabel);
}

TokenIds id_list(const Json& record, const std::string& name, int64_t vocabulary) {
  const Json* list = field(record, name);
  if (list == nullptr || !list->is_array() || list->empty() ||
      !std::ranges::all_of(*list, &Json::is_number_integer))
    throw InputError("\"{}\" must be a list of integers, with at least one", name);
  for (const Json& id : *list) check_token_id(id, name, vocabulary);
  return list->get<TokenIds>();
}

LabelledTokens ids_of_side(const Json& record, const std::string& side, int64_t vocabulary) {
  LabelledTokens joined{id_list(record, "prompt_ids", vocabulary)};
  joined.labels.assign(joined.tokens.size(), kIgnoredLabel);
  for (TokenIds* whole : {&joined.tokens, &joined.labels})
    std::ranges::copy(id_list(record, side + "_ids", vocabulary), std::back_inserter(*whole));
  return joined;
}

bool is_trained_as_usual(const Turn& turn) { return turn.trained == turn.is_assistant(); }

// Whether no answer after the first trained one is marked as untrained.
bool ends_with_one_completion(const Conversation& chat) {
  return std::all_of(std::ranges::find(chat.turns, true, &Turn::trained), chat.turns.end(),
                     is_trained_as_usual);
}

// TRL trains on all that follows the prompt, such as the line break after the end token.
void train_to_the_end(LabelledTokens& sample) {
  bool has_begun = false;
  for (size_t i = 0; i < sample.labels.size(); ++i) {
    if (has_begun && sample.labels[i] == kIgnoredLabel) sample.labels[i] = sample.tokens[i];
    has_begun |= sample.labels[i] != kIgnoredLabel;
  }
}

}  // namespace

void RecordEncoder::check_columns_were_found() const {
  for (const auto& [name, own] : options_.columns) {
    if (!own.empty() && !found_columns_.contains(name) && !options_.columns_are_optional)
      throw InputError("--columns has {}={}, and no record has a column {}. Check its spelling",
                       name, own, excerpt(own));
  }
}

EncodedRecord RecordEncoder::encode(Record record, const std::string& file) {
  const bool is_json = record.kind == Record::Kind::kJson;
  if (options_.pairs && !is_json)
    throw InputError("{} has no records, and --objective needs pairs of answers", file);
  if (options_.prompts && !is_json) {
    throw InputError(
        "{} has no records, so it does not say where one prompt ends and the next begins. Give "
        "JSON Lines or a table, with a \"prompt\" in each record",
        file);
  }
  if (record.kind == Record::Kind::kIds) return as_text(record.ids);
  const Json parsed = parse_record(record, file);
  return at_line(record, file, [&] {
    if (options_.prompts) return encode_prompt(record, parsed);
    return is_json ? encode_fields(record, parsed)
                   : as_text(encode_text(record.bytes, record.first, record.last),
                             tokenizer().start_size());
  });
}

EncodedRecord RecordEncoder::encode_fields(const Record& record, const Json& parsed) {
  EncodedRecord encoded{EncodedRecord::Shape::kNone};
  with_fields(record, parsed, [&](const RecordFields& fields) {
    if (!options_.selection.has_all() &&
        !options_.selection.has((options_.pairs ? hash_of_prompt : hash_of_content)(fields.values)))
      return;
    encoded = options_.pairs ? encode_pair(fields.values, fields.text)
                             : encode_json(fields.values, fields.text);
    encoded.has_null_argument = fields.has_null_argument;
  });
  return encoded;
}

EncodedRecord RecordEncoder::encode_prompt(const Record& record, const Json& parsed) {
  const PromptOptions& how = options_.prompts.value();
  EncodedPrompt prompt;
  with_fields(record, parsed, [&](const RecordFields& fields) { prompt = prompt_in(fields, how); });
  if (!options_.selection.has(hash_of_tokens(prompt.ids))) return {EncodedRecord::Shape::kNone};
  prompt.columns = columns_of(record);
  if (auto answer = answer_column(parsed); answer && !options_.columns.contains("completion"))
    prompt.reference = std::move(answer);
  if (how.check && std::ssize(prompt.ids) <= options_.max_length) how.check(prompt);
  EncodedRecord encoded = as_record(prompt);
  if (prompt.is_chat) {
    encoded.end_of_turn = end_of_turn();
    encoded.dated = chat_template().mentions("strftime_now");
  }
  return encoded;
}

EncodedPrompt RecordEncoder::prompt_in(const RecordFields& fields, const PromptOptions& how) {
  const Json& record = fields.values;
  std::optional<std::string> reference;
  for (const char* name : {"completion", "output", "response", "chosen"}) {
    if (!reference) reference = text_field(record, name);
  }
  if (field(record, "prompt_ids") != nullptr)
    return {.ids = id_list(record, "prompt_ids", options_.vocabulary), .reference = reference};
  if (field(record, "input_ids") != nullptr)
    return {.ids = prompt_of_lists(encode_token_lists(record, options_.vocabulary)),
            .reference = reference};
  std::optional<std::string> text = text_field(record, "prompt");
  if (!text) text = text_field(record, "text");
  if (std::optional<Conversation> chat = chat_to_answer(fields, text, how, reference)) {
    const Json* prompt = field(record, "prompt");
    const Json given = prompt != nullptr && prompt->is_array() ? *prompt : messages_of(*chat);
    return {encode_chat_prompt(std::move(*chat), chat_template(), tokenizer()), true, reference,
            given};
  }
  if (!text)
    refuse_form(record,
                R"(a "prompt", "messages", "conversations", "instruction", "text" or "prompt_ids")",
                "prompt=question");
  if (how.system || !text_field(record, "system").value_or("").empty())
    throw InputError(
        "a prompt that is text goes through no template, so a system message has no place. Add "
        "--chat");
  return {.ids = tokenizer().encode_part(*text, /*first=*/true, /*last=*/false),
          .reference = reference,
          .given = *text};
}

void RecordEncoder::with_fields(const Record& record, const Json& parsed, const Encode& encode) {
  std::set<std::string> found;
  const RecordFields fields = fields_of(record, parsed, options_, found);
  if (!found.empty()) {
    const std::scoped_lock lock(mutex_);
    found_columns_.insert(found.begin(), found.end());
  }
  const auto likely_cause = [&]() -> std::string {
    for (const auto& [name, own] : options_.columns) {
      if (!own.empty() && !found.contains(name) && !options_.columns_are_optional)
        return formatted("--columns names {}, which is not among its columns, {}; and ",
                         excerpt(own), describe_columns(record, parsed));
    }
    return "";
  };
  try {
    encode(fields);
  } catch (const EncoderUnusable&) {
    throw;
  } catch (const UnknownForm& error) {
    throw InputError("{}{}. Its columns are {}; say which is which, as in --columns {}",
                     likely_cause(), error.what(), describe_columns(record, parsed), error.example);
  } catch (const InputError& error) {
    throw InputError("{}{}", likely_cause(), error.what());
  }
}

EncodedRecord RecordEncoder::encode_json(const Json& record, std::string_view text) {
  refuse_preferences(record);
  if (field(record, "input_ids") != nullptr) {
    // A numeric label is a class, and does not mark a bad answer.
    if (const Json* label = field(record, "label"); label != nullptr && label->is_boolean())
      refuse_bad_answer(record);
    return encode_token_lists(record, options_.vocabulary);
  }
  const Json* prompt = field(record, "prompt");
  if (field(record, "messages") != nullptr || field(record, "conversations") != nullptr ||
      field(record, "instruction") != nullptr || (prompt != nullptr && prompt->is_array())) {
    refuse_bad_answer(record);
    // The text is parsed again, since a template needs a record's keys in their original order.
    const Conversation chat = conversation_in(jinja::Value::from_json(text)).value();
    const bool is_plain = prompt == nullptr && std::ranges::all_of(chat.turns, is_trained_as_usual);
    return encode_messages(chat, options_.train_on == TrainOn::kAll ||
                                     (options_.train_on == TrainOn::kWholeChats && is_plain));
  }
  const std::optional<std::string> question = text_field(record, "prompt");
  if (const std::optional<std::string> completion = text_field(record, "completion");
      question && completion) {
    refuse_bad_answer(record);
    refuse_system_without_template(record);
    return encode_completion(*question, *completion);
  }
  if (const std::optional<std::string> whole = text_field(record, "text")) {
    if (trimmed(*whole).empty()) return {EncodedRecord::Shape::kNone};
    const TokenIds tokens = encode_text(*whole);
    if (!options_.cuts_texts) return as_text(tokens, tokenizer().start_size());
    return {.sequences = {{tokens, tokens}}};
  }
  refuse_form(
      record,
      R"(a "text" string, "messages", "conversations", "prompt" and "completion", "instruction" and "output", or "input_ids")",
      "prompt=question,completion=answer");
}

EncodedRecord RecordEncoder::encode_pair(const Json& record, std::string_view text) {
  EncodedRecord pair{EncodedRecord::Shape::kPair};
  if (field(record, "chosen_ids") != nullptr) {
    for (const char* side : {"chosen", "rejected"})
      pair.sequences.push_back(ids_of_side(record, side, options_.vocabulary));
    return pair;
  }
  const auto lacks = [&](const char* name) { return field(record, name) == nullptr; };
  if ((lacks("chosen") || lacks("rejected")) && std::ranges::all_of(kOtherRejectedFields, lacks)) {
    refuse_form(
        record,
        R"("chosen" and "rejected" answers, or "prompt_ids", "chosen_ids" and "rejected_ids")",
        "prompt=question,chosen=good,rejected=bad");
  }
  const std::optional<std::string> prompt = text_field(record, "prompt");
  if (const auto chosen = text_field(record, "chosen"), rejected = text_field(record, "rejected");
      chosen && rejected && lacks("messages") && lacks("conversations") &&
      (prompt || (lacks("prompt") && lacks("instruction")))) {
    refuse_system_without_template(record);
    for (const std::string& answer : {*chosen, *rejected})
      pair.sequences.push_back(encode_completion(prompt.value_or(""), answer).sequences.front());
    if (prompt) return pair;
    leave_out_common_start(pair.sequences);
    const auto is_left_out = [&](const char* name) {
      return chosen->find(text_field(record, name).value_or("")) == std::string::npos;
    };
    if (std::ranges::any_of(std::array{"question", "query", "input", "context", "problem"},
                            is_left_out) ||
        !share_a_prompt(*chosen, *rejected) ||
        std::ranges::count(pair.sequences[0].labels, kIgnoredLabel) <=
            std::ssize(tokenizer().encode("")))
      refuse_form(record, R"(a "prompt", or answers that both start with it)", "prompt=question");
    return pair;
  }
  // A template that rewrites earlier turns makes several sequences of an answer of several turns.
  const auto [chosen, rejected] = preference_in(jinja::Value::from_json(text));
  pair = encode_messages(chosen);
  pair.shape = EncodedRecord::Shape::kPair;
  pair.chosen_sequences = pair.sequences.size();
  std::ranges::move(encode_messages(rejected).sequences, std::back_inserter(pair.sequences));
  return pair;
}

EncodedRecord RecordEncoder::encode_messages(const Conversation& chat, bool whole) {
  refuse_blank_turns(chat);
  const ChatTemplate& format = chat_template();
  EncodedRecord encoded =
      (whole ? encode_whole_chat : encode_chat)(chat, format, tokenizer(), eos_id());
  if (options_.train_on == TrainOn::kWholeChats && ends_with_one_completion(chat))
    std::ranges::for_each(encoded.sequences, train_to_the_end);
  for (const LabelledTokens& sample : encoded.sequences) {
    for (const int32_t id : sample.tokens)
      check_token_id(id, "the tokenised chat", options_.vocabulary);
  }
  return encoded;
}

// A token that spans the end of the prompt counts as part of the completion.
EncodedRecord RecordEncoder::encode_completion(const std::string& prompt,
                                               const std::string& completion) {
  const TokenIds tokens = encode_text(prompt + completion);
  const TokenIds of_prompt = tokenizer().encode_part(prompt, /*first=*/true, /*last=*/false);
  TokenIds labels = tokens;
  if (options_.pairs || options_.train_on != TrainOn::kAll)
    std::fill(labels.begin(), std::ranges::mismatch(labels, of_prompt).in1, kIgnoredLabel);
  return {.sequences = {{tokens, labels}}};
}

// A text ends with the end-of-text token, or the model would unlearn how to stop.
TokenIds RecordEncoder::encode_text(std::string_view text, bool first, bool last) {
  const std::optional<int32_t> eos = eos_id();
  const std::string end = last && eos ? tokenizer().decode(std::array{*eos}) : "";
  if (!end.empty() && jinja::strip_right(text).ends_with(end)) text = jinja::strip_right(text);
  TokenIds ids = tokenizer().encode_part(text, first, last);
  if (last && eos && (ids.empty() || ids.back() != *eos)) ids.push_back(*eos);
  for (const int32_t id : ids) check_token_id(id, "the tokenised text", options_.vocabulary);
  return ids;
}

const Tokenizer& RecordEncoder::tokenizer() {
  const std::scoped_lock lock(mutex_);
  if (!tokenizer_)
    load_for_all_records([&] { tokenizer_ = Tokenizer::from_files(options_.model_files); });
  return *tokenizer_;
}

const ChatTemplate& RecordEncoder::chat_template() {
  const std::scoped_lock lock(mutex_);
  if (!chat_template_)
    load_for_all_records([&] { chat_template_.emplace(options_.for_chat_template()); });
  return *chat_template_;
}

std::optional<int32_t> RecordEncoder::end_of_turn() {
  const ChatTemplate& format = chat_template();
  const Tokenizer& tokens = tokenizer();
  const std::scoped_lock lock(mutex_);
  if (!end_of_turn_)
    load_for_all_records([&] { end_of_turn_.emplace(end_of_answers(format, tokens)); });
  return end_of_turn_.value();
}

std::optional<int32_t> RecordEncoder::eos_id() {
  const std::optional<int32_t> own = tokenizer().eos_id();
  return own ? own : options_.eos_id;
}

}  // namespace zerotrain
