#include "data/readers.h"

#include "data/tokenizer.h"
#include "data/unicode.h"

namespace zerotrain {
namespace {

constexpr std::string_view kWhiteSpace = " \t\r\n";

// A field that is present and not null.
const Json* field(const Json& record, const char* name) {
  const auto found = record.find(name);
  return found == record.end() || found->is_null() ? nullptr : &*found;
}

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
      int64_t number = 0;
      for (const Json& record : parse_json(text, {name})) {
        place_ = formatted("{}, record {}", name, ++number);
        read_record(record);
      }
    } else if (text[start] == '{' || extension.starts_with(".json")) {
      read_json_lines(text, name);
    } else {
      throw InputError(
          "{} is neither JSON Lines nor a JSON array. If it is plain text, name it *.txt", name);
    }
  }

  Dataset finish(Log& log) && {
    if (truncated_samples_ > 0) {
      log.warning(formatted("cut {} of {} to {} tokens, which drops {}; --seq-len keeps more",
                            truncated_samples_, counted(dataset_.size(), "sample"),
                            options_.max_length, counted(truncated_tokens_, "token")));
    }
    return std::move(dataset_);
  }

 private:
  void read_json_lines(std::string_view text, const std::string& name) {
    for (int64_t number = 1; !text.empty(); ++number) {
      const std::string_view line = text.substr(0, text.find('\n'));
      text.remove_prefix(std::min(line.size() + 1, text.size()));
      if (line.find_first_not_of(kWhiteSpace) == std::string_view::npos) continue;
      place_ = formatted("{}, line {}", name, number);
      read_record(parse_json(line, {name, number}));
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

  void read_record(const Json& record) {
    if (const Json* ids = field(record, "input_ids")) return read_token_record(record, *ids);
    const Json* text = field(record, "text");
    if (text == nullptr || !text->is_string()) {
      throw InputError(
          "{}: expected a record with a \"text\" string or an \"input_ids\" list, but found {}",
          place_, excerpt(record));
    }
    const TokenIds ids = encode(text->get_ref<const std::string&>());
    add({ids, ids});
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

  // A text ends with the end-of-text token, or the model would unlearn how to stop.
  TokenIds encode(std::string_view text) {
    if (!tokenizer_) tokenizer_ = Tokenizer::from_folder(options_.model_folder);
    TokenIds ids = tokenizer_->encode(text);
    const std::optional<int32_t> eos =
        tokenizer_->eos_id() ? tokenizer_->eos_id() : options_.eos_id;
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
  Dataset dataset_;
  std::string place_;  // of the record being read, for messages
  int64_t truncated_samples_ = 0;
  int64_t truncated_tokens_ = 0;
};

}  // namespace

Dataset read_dataset(const std::vector<Path>& files, const DataOptions& options, Log& log) {
  Reader reader(options);
  for (const Path& file : files) reader.read_file(file);
  Dataset dataset = std::move(reader).finish(log);
  if (dataset.target_count() == 0) {
    throw InputError(
        "{} has no token to predict: every sample is shorter than two tokens, or has only "
        "labels of -100 within its first {} (--seq-len)",
        files.front().string(), options.max_length);
  }
  return dataset;
}

}  // namespace zerotrain
