#include "runtime/setup/prompter.h"

#include "core/regex.h"

namespace zerotrain {
namespace {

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

}  // namespace

GenerationWork generation_work_of(const RunConfig& config, const SamplingOptions& sampling) {
  const int64_t prefill = config.pass_tokens.is_imposed() ? config.pass_tokens.value_or(0) : 0;
  return {.marks_tokens = sampling.repetition_penalty != 1,
          .most_sequences = config.max_sequences.if_given(),
          .most_cache_tokens = config.cache_tokens.if_given(),
          .most_prefill_tokens = prefill > 0 ? std::optional(prefill) : std::nullopt};
}

Prompter::Prompter(const Placement& placement, GenerationSettings settings)
    : settings_(std::move(settings)),
      model_(placement.stored.architecture),
      empty_work_(generation_work_of(placement.config, settings_.sampling)),
      system_(placement.config.system.if_given()),
      stops_{placement.stored.describe().stop_ids(), settings_.stop_texts},
      stops_of_chats_(stops_) {
  try {
    tokenizer_ = std::make_shared<Tokenizer>(Tokenizer::from_files(placement.stored.files));
  } catch (const InputError& error) {
    if (!stops_.texts.empty()) throw;
    why_no_tokenizer_ = error.what();
  }
}

const Tokenizer& Prompter::tokenizer() const {
  if (!tokenizer_) throw InputError("{}", why_no_tokenizer_);
  return *tokenizer_;
}

Dialogue Prompter::begin_dialogue(const ChatTemplateOptions& chat_template) {
  Dialogue dialogue(chat_template, tokenizer(), system_);
  stops_of_chats_ = stops_;
  for (const std::optional<int32_t> id : {dialogue.end_of_turn(), tokenizer().eos_id()}) {
    if (id) stops_of_chats_.ids.push_back(*id);
  }
  if (std::string tag = tag_after_answers(dialogue, tokenizer()); !tag.empty())
    stops_of_chats_.texts.push_back(std::move(tag));
  return dialogue;
}

Request Prompter::request_for(TokenIds prompt, bool is_chat) const {
  const int64_t limit = new_token_limit(prompt, settings_.new_tokens(is_chat), model_);
  if (const int64_t most = empty_work_.most_cache_tokens.value_or(INT64_MAX);
      std::ssize(prompt) + limit > most) {
    throw InputError(
        "the prompt has {}, and with {} new ones it can never fit in --cache-tokens {}. Raise "
        "that, or lower --max-new-tokens",
        counted(std::ssize(prompt), "token"), limit, most);
  }
  return {.prompt = std::move(prompt),
          .answers = settings_.answers,
          .limit = limit,
          .is_chat = is_chat};
}

void Prompter::add_prompts(GenerationWork& work, const Dataset& prompts,
                           const ChatTemplateOptions& chat_template, Log& log) {
  constexpr int64_t kPromptsBetweenReleases = 1024;
  int64_t shortened = 0;
  int64_t longest = 0;
  for (int64_t index = 0; index < prompts.size(); ++index) {
    EncodedPrompt prompt = prompt_at(prompts, index);
    const Request request = request_for(std::move(prompt.ids), prompt.is_chat);
    work.add(std::ssize(request.prompt), request.limit, request.answers);
    longest = std::max(longest, std::ssize(request.prompt));
    shortened += request.limit < settings_.new_tokens(request.is_chat) ? 1 : 0;
    if (index % kPromptsBetweenReleases == 0) prompts.release_pages();
  }
  if (prompts.provenance().has_chats) begin_dialogue(chat_template);
  warn_if_past_context(longest, log);
  if (shortened > 0)
    log.note(formatted("this model's {} positions allow fewer new tokens after {}",
                       model_.max_positions, counted(shortened, "prompt")));
}

void Prompter::warn_if_past_context(int64_t prompt_tokens, Log& log) const {
  if (prompt_tokens > model_.max_positions)
    log.warning(
        formatted("a prompt has {} tokens, and this model was trained on at most {}. Expect a poor "
                  "answer to it",
                  prompt_tokens, model_.max_positions));
}

GeneratorOptions Prompter::generator_options() const {
  return {.sampling = settings_.sampling,
          .stops = stops_,
          .stops_of_chats = stops_of_chats_,
          .tokenizer = tokenizer_.get()};
}

}  // namespace zerotrain
