#include "data/readers.h"

#include "data/chat_template.h"
#include "data/unicode.h"

namespace zerotrain {
namespace {

constexpr std::string_view kWhiteSpace = " \t\r\n";

// A field that is present, in any letter case, and not null.
const Json* field(const Json& record, std::string_view name) {
  for (auto entry = record.begin(); record.is_object() && entry != record.end(); ++entry) {
    if (!entry->is_null() && lowercase(entry.key()) == name) return &*entry;
  }
  return nullptr;
}

// A template needs a record's keys in their order, which a Json does not keep.
using OrderedRecord = std::function<jinja::Value()>;

class Reader {
 public:
  explicit Reader(const DataOptions& options) : options_(options) {}

  void read_file(const Path& file) {
    const std::string text = read_text_file(file);
    const std::string name = file.string();
    if (const std::optional<size_t> invalid = first_invalid_utf8(text)) {
      throw InputError("{}, line {}: this is not UTF-8 text. Save the file as UTF-8", name,
                       1 + std::ranges::count(std::string_view(text).substr(0, *invalid), '\n'));
    }
    const size_t start = text.find_first_not_of(kWhiteSpace);
    if (start == std::string::npos) throw InputError("{} is empty", name);

    const std::string extension = lowercase(file.extension().string());
    if (extension == ".txt" || extension == ".md") {
      place_ = name;
      read_plain_text(text);
    } else if (text[start] == '[') {
      read_json_array(text, name);
    } else if (text[start] == '{' || extension.starts_with(".json")) {
      read_json_lines(text, name);
    } else {
      throw InputError(
          "{} is neither JSON Lines nor a JSON array. If it is plain text, name it *.txt", name);
    }
  }

  TokenizedData finish(Log& log) && {
    if (untrained_chats_ > 0) {
      log.warning(formatted("{} of {} have no assistant's turn to train on", untrained_chats_,
                            counted(dataset_.size(), "sample")));
    }
    if (closed_chats_ > 0) {
      log.note(
          formatted("the chat template ends a turn with no special token, so the end-of-text token "
                    "was added to {}",
                    counted(closed_chats_, "chat")));
    }
    if (truncated_samples_ > 0) {
      log.warning(formatted("cut {} of {} to {} tokens, which drops {}; --seq-len keeps more",
                            truncated_samples_, counted(dataset_.size(), "sample"),
                            options_.max_length, counted(truncated_tokens_, "token")));
    }
    return {std::move(dataset_), end_of_turn_};
  }

 private:
  void read_json_lines(std::string_view text, const std::string& name) {
    for (int64_t number = 1; !text.empty(); ++number) {
      const std::string_view line = text.substr(0, text.find('\n'));
      text.remove_prefix(std::min(line.size() + 1, text.size()));
      if (line.find_first_not_of(kWhiteSpace) == std::string_view::npos) continue;
      place_ = formatted("{}, line {}", name, number);
      read_record(parse_json(line, {name, number}), [&] { return jinja::Value::from_json(line); });
    }
  }

  void read_json_array(std::string_view text, const std::string& name) {
    jinja::List ordered;
    size_t index = 0;
    for (const Json& record : parse_json(text, {name})) {
      place_ = formatted("{}, record {}", name, index + 1);
      read_record(record, [&] {
        if (ordered.empty()) ordered = jinja::Value::from_json_array(text);
        return ordered[index];
      });
      ++index;
    }
  }

  // One document, cut into samples of the greatest length.
  void read_plain_text(std::string_view text) {
    std::string unix_text;
    for (size_t i = 0; i < text.size(); ++i) {
      if (!text.substr(i).starts_with("\r\n")) unix_text += text[i];
    }
    const TokenIds ids = encode(unix_text);
    for (std::span rest(ids); !rest.empty();) {
      const std::span window = rest.first(std::min<size_t>(rest.size(), options_.max_length));
      add({window, window});
      rest = rest.subspan(window.size());
    }
  }

  void read_record(const Json& record, const OrderedRecord& ordered) {
    if (const Json* ids = field(record, "input_ids")) return read_token_record(record, *ids);
    const Json* prompt = field(record, "prompt");
    const Json* completion = field(record, "completion");
    if (field(record, "messages") != nullptr || field(record, "conversations") != nullptr ||
        field(record, "instruction") != nullptr || (prompt != nullptr && prompt->is_array())) {
      return read_chat(ordered);
    }
    if (prompt != nullptr && prompt->is_string() && completion != nullptr &&
        (completion->is_string() || completion->is_number()))
      return read_completion(
          *prompt, completion->is_string() ? completion->get<std::string>() : completion->dump());
    const Json* text = field(record, "text");
    if (text == nullptr || !text->is_string()) {
      throw InputError(
          R"({}: expected a record with a "text" string, "messages", "conversations", "prompt" and "completion", "instruction" and "output", or "input_ids", but found {})",
          place_, excerpt(record));
    }
    const TokenIds ids = encode(text->get_ref<const std::string&>());
    add({ids, ids});
  }

  // A token that reaches into the completion belongs to it.
  void read_completion(const std::string& prompt, const std::string& completion) {
    const TokenIds ids = encode(prompt + completion);
    TokenIds labels = ids;
    const TokenIds of_prompt = tokenizer().encode(prompt);
    std::fill(labels.begin(), std::ranges::mismatch(labels, of_prompt).in1, kIgnoredLabel);
    add({ids, labels});
  }

  void read_chat(const OrderedRecord& ordered) {
    if (!chat_template_) chat_template_.emplace(options_.model_folder, options_.chat_template);
    const Tokenizer& model_tokenizer = tokenizer();
    Conversation chat;
    EncodedChat encoded;
    try {
      chat = conversation_in(ordered()).value();
      encoded = chat_template_->encode(chat, model_tokenizer);
    } catch (const InputError& error) {
      throw InputError("{}: {}", place_, error.what());
    }
    if (std::ranges::none_of(chat.turns, &Turn::trained)) ++untrained_chats_;
    if (chat.turns.back().trained && !encoded.end_of_turn && eos_id()) {
      // Or the model would never learn to stop. What the template wrote last leads up to it.
      for (size_t i = encoded.labels.size(); i > 0 && encoded.labels[i - 1] == kIgnoredLabel; --i)
        encoded.labels[i - 1] = encoded.tokens[i - 1];
      encoded.tokens.push_back(*eos_id());
      encoded.labels.push_back(*eos_id());
      encoded.end_of_turn = eos_id();
      ++closed_chats_;
    }
    if (!end_of_turn_) end_of_turn_ = encoded.end_of_turn;
    for (const int32_t id : encoded.tokens) check_id(id, "the tokenised chat");
    add({encoded.tokens, encoded.labels});
  }

  void read_token_record(const Json& record, const Json& input_ids) {
    TokenIds tokens = token_list(input_ids, "input_ids");
    const auto parallel_list = [&](const char* name, const TokenIds& fallback) {
      const Json* given = field(record, name);
      TokenIds values = given != nullptr ? token_list(*given, name) : fallback;
      if (values.size() != tokens.size()) {
        throw InputError(
            "{}: \"{}\" has {} entries and \"input_ids\" has {}; they must be equally long", place_,
            name, values.size(), tokens.size());
      }
      return values;
    };
    TokenIds labels = parallel_list("labels", tokens);
    // Padding is dropped, since samples are never padded here.
    const TokenIds attended = parallel_list("attention_mask", TokenIds(tokens.size(), 1));
    size_t kept = 0;
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (attended[i] == 0) continue;
      tokens[kept] = tokens[i];
      labels[kept++] = labels[i];
    }
    add({std::span(tokens).first(kept), std::span(labels).first(kept)});
  }

  TokenIds token_list(const Json& list, std::string_view name) const {
    if (!list.is_array())
      throw InputError("{}: \"{}\" must be a list of integers, not {}", place_, name,
                       excerpt(list));
    TokenIds ids;
    for (const Json& value : list) {
      if (!value.is_number() || value != std::floor(value.get<double>())) {
        throw InputError("{}: \"{}\" must be a list of integers, but holds {}", place_, name,
                         excerpt(value));
      }
      if (name != "labels" || value != kIgnoredLabel) check_id(value.get<double>(), name);
      ids.push_back(value);
    }
    return ids;
  }

  void check_id(double id, std::string_view source) const {
    if (id < 0 || id >= static_cast<double>(options_.vocabulary)) {
      throw InputError(
          "{}: the token id {} in {} is outside the model's vocabulary of {} (ids 0 to {}). "
          "Tokenise with this model's tokenizer",
          place_, id, source, options_.vocabulary, options_.vocabulary - 1);
    }
  }

  const Tokenizer& tokenizer() {
    if (!tokenizer_) tokenizer_ = Tokenizer::from_folder(options_.model_folder);
    return *tokenizer_;
  }

  std::optional<int32_t> eos_id() {
    return tokenizer().eos_id() ? tokenizer().eos_id() : options_.eos_id;
  }

  // A text ends with the end-of-text token, or the model would unlearn how to stop.
  TokenIds encode(std::string_view text) {
    TokenIds ids = tokenizer().encode(text);
    const std::optional<int32_t> eos = eos_id();
    if (eos && (ids.empty() || ids.back() != *eos)) ids.push_back(*eos);
    for (const int32_t id : ids) check_id(id, "the tokenised text");
    return ids;
  }

  void add(Sequence sample) {
    if (std::ssize(sample.tokens) > options_.max_length) {
      ++truncated_samples_;
      truncated_tokens_ += std::ssize(sample.tokens) - options_.max_length;
      sample = {sample.tokens.first(options_.max_length), sample.labels.first(options_.max_length)};
    }
    dataset_.add(sample);
  }

  const DataOptions& options_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> chat_template_;
  std::optional<int32_t> end_of_turn_;
  Dataset dataset_;
  std::string place_;  // of the record being read, for messages
  int64_t untrained_chats_ = 0;
  int64_t closed_chats_ = 0;
  int64_t truncated_samples_ = 0;
  int64_t truncated_tokens_ = 0;
};

}  // namespace

TokenizedData read_dataset(const std::vector<Path>& files, const DataOptions& options, Log& log) {
  Reader reader(options);
  for (const Path& file : files) reader.read_file(file);
  TokenizedData data = std::move(reader).finish(log);
  if (data.samples.target_count() == 0) {
    throw InputError(
        "{} has no token to predict: every sample is shorter than two tokens, or has only "
        "prompts or labels of -100 within its first {} (--seq-len)",
        files.front().string(), options.max_length);
  }
  return data;
}

}  // namespace zerotrain
