#include <condition_variable>
#include <thread>

#include "core/regex.h"
#include "data/encoding/dialogue.h"
#include "generation/generator.h"
#include "runtime/commands/commands.h"
#include "runtime/setup/data_source.h"
#include "runtime/setup/engine_builder.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

constexpr int64_t kDefaultCompletionTokens = 128;
constexpr int64_t kDefaultAnswerTokens = 2048;

// Returns the tag that the chat template puts after an answer, such as <|im_end|>; empty if there
// is none. A tokenizer that has no token for the tag encodes it as several ordinary tokens.
std::string tag_after_answers(Dialogue dialogue, const Tokenizer& tokenizer) {
  try {
    dialogue.ask("Ready?");
    dialogue.add_answer("Yes.");
    const std::string chat = tokenizer.decode(dialogue.ask("Sure?"));
    const auto tag = Regex(R"((?<=Yes\.)<[^<>\s]+>)", "").find_nonempty(chat);
    return tag ? chat.substr(tag->begin, tag->size()) : "";
  } catch (const InputError&) {
    return "";  // a template need not take a second turn
  }
}

void note_unused_settings(const CompanionFiles& files, Log& log) {
  const std::optional<Path> file = files.find(kGenerationConfig);
  if (!file) return;
  const Json settings = read_json_object(*file);
  std::vector<std::string> unused;
  for (const auto& [key, value] : settings.items()) {
    if (!value.is_null() && value != false &&
        !is_ascii_match(key, "_.*|.*_token_id|transformers_version|use_cache|cache_.*|output_.*"))
      unused.push_back(excerpt(key));
  }
  if (!unused.empty())
    log.note(formatted("these settings of {} are not used: {}", kGenerationConfig, join(unused)));
}

SamplingOptions sampling_of(const RunConfig& config) {
  const bool truncates = config.top_k.given() || *config.top_p < 1;
  return {config.temperature.value_or(truncates ? 1 : 0), config.top_k.if_given(), *config.top_p,
          static_cast<uint64_t>(*config.seed)};
}

// The model of a `generate` or a `chat`. Its weights are loaded only once a prompt has passed the
// checks. Its calls are collective.
class GeneratingModel {
 public:
  GeneratingModel(const RunConfig& config, Job& job, Observer& observer)
      : observer_(observer),
        builder_(config, job, observer),
        placement_(builder_.place(Purpose::kInference)),
        tokenizer_(Tokenizer::from_files(placement_.stored.files)),
        stops_{placement_.stored.describe().stop_ids()} {
    note_unused_settings(placement_.stored.files, observer);
    if (placement_.position.sequence.size > 1)
      observer.note("sequence_parallel_size has no effect on generation");
  }

  const Tokenizer& tokenizer() const { return tokenizer_; }
  int64_t peak_memory_bytes() const { return engine_->memory_tracker().peak_device_bytes(); }

  // After this call, an answer also stops where the chat template ends a turn.
  Dialogue begin_dialogue(const RunConfig& config) {
    const DataSource source(config, placement_.stored, {}, builder_.job());
    Dialogue dialogue(source.options.for_chat_template(), tokenizer_, config.system.if_given());
    for (const std::optional<int32_t> id : {dialogue.end_of_turn(), tokenizer_.eos_id()}) {
      if (id) stops_.ids.push_back(*id);
    }
    stops_.marker = tag_after_answers(dialogue, tokenizer_);
    return dialogue;
  }

  // The fit check counts only the prompt, since the answer may end at once.
  void load(int64_t prompt_length) {
    engine_ = builder_.start(builder_.plan(
        placement_, {.most_tokens_in = [=](int64_t) { return prompt_length; }, .generates = true}));
    builder_.job().enter("during inference");
  }

  Generator::Continuation continue_from(const TokenIds& prompt, int64_t most_tokens) {
    const Architecture& model = placement_.stored.architecture;
    const int64_t limit = new_token_limit(prompt, most_tokens, model, observer_);
    const SamplingOptions sampling = sampling_of(placement_.config);
    if (!engine_) load(std::ssize(prompt));
    return Generator(*engine_, model, tokenizer_, sampling, stops_, observer_)
        .continue_from(prompt, limit);
  }

 private:
  Observer& observer_;
  EngineBuilder builder_;
  Placement placement_;
  Tokenizer tokenizer_;
  StopConditions stops_;
  std::unique_ptr<EngineCore> engine_;
};

// Reports progress while it waits, since the user may think for longer than the other ranks'
// timeout.
std::optional<std::string> read_message_with_keep_alive(const Conversant& user, const Job& job) {
  const std::jthread keeping_alive([&](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    try {
      while (!std::condition_variable_any().wait_for(lock, stop, std::chrono::milliseconds(200),
                                                     [&] { return stop.stop_requested(); }))
        job.advance();
    } catch (const PeerError&) {  // NOLINT(bugprone-empty-catch): it will be thrown again
    }
  });
  return user.next_message();
}

std::optional<std::string> next_message(const Conversant& user, Job& job) {
  const std::optional<std::string> own =
      job.rank() == 0 ? read_message_with_keep_alive(user, job) : std::nullopt;
  const std::string marked = job.exchange(own ? '>' + *own : "").front();
  return marked.empty() ? std::nullopt : std::optional(marked.substr(1));
}

}  // namespace

Json generate(const RunConfig& config, Job& job, Observer& observer) {
  config.prompt.require();
  if (first_invalid_utf8(*config.prompt)) throw InputError("--prompt is not UTF-8 text");
  const bool is_chat = *config.chat;
  if (!is_chat) config.system.refuse("it needs --chat");
  GeneratingModel model(config, job, observer);
  const TokenIds prompt =
      is_chat ? model.begin_dialogue(config).ask(*config.prompt)
              : model.tokenizer().encode_part(*config.prompt, /*first=*/true, /*last=*/true);
  const auto [ids, text, ended] = model.continue_from(
      prompt,
      config.max_new_tokens.value_or(is_chat ? kDefaultAnswerTokens : kDefaultCompletionTokens));
  return {{"text", text},
          {"token_ids", ids},
          {"prompt_token_ids", prompt},
          {"ended", ended},
          {"peak_memory_bytes", model.peak_memory_bytes()}};
}

void chat(const RunConfig& config, const Conversant& user, Job& job, Observer& observer) {
  GeneratingModel model(config, job, observer);
  Dialogue dialogue = model.begin_dialogue(config);
  model.load(std::ssize(Dialogue(dialogue).ask("Ready?")));
  while (const std::optional<std::string> message = next_message(user, job)) {
    const auto [ids, text, ended] = model.continue_from(
        dialogue.ask(*message), config.max_new_tokens.value_or(kDefaultAnswerTokens));
    dialogue.add_answer(text);
    if (job.rank() == 0) user.answered(text);
    if (!ended)
      observer.note(formatted("the answer was cut off after {}; see --max-new-tokens",
                              counted(std::ssize(ids), "token")));
  }
}

}  // namespace zerotrain
