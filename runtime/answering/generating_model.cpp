#include "runtime/answering/generating_model.h"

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

GeneratingModel::GeneratingModel(const RunConfig& config, Job& job, Observer& observer)
    : observer_(observer),
      builder_(config, job, observer),
      placement_(builder_.place(Purpose::kInference)),
      settings_(decide_generation(config, placement_.stored.files, observer)),
      data_(config, placement_.stored, {}, job),
      stops_{placement_.stored.describe().stop_ids(), settings_.stop_texts},
      stops_of_chats_(stops_) {
  try {
    tokenizer_ = Tokenizer::from_files(placement_.stored.files);
  } catch (const InputError& error) {
    if (!stops_.texts.empty()) throw;
    why_no_tokenizer_ = error.what();
  }
  if (placement_.position.sequence.size > 1)
    observer.note("sequence_parallel_size has no effect on generation");
}

const Tokenizer& GeneratingModel::tokenizer() const {
  if (!tokenizer_) throw InputError("{}", why_no_tokenizer_);
  return *tokenizer_;
}

Dialogue GeneratingModel::begin_dialogue() {
  Dialogue dialogue(data_.options.for_chat_template(), tokenizer(),
                    placement_.config.system.if_given());
  for (const std::optional<int32_t> id : {dialogue.end_of_turn(), tokenizer().eos_id()}) {
    if (id) stops_of_chats_.ids.push_back(*id);
  }
  if (std::string tag = tag_after_answers(dialogue, tokenizer()); !tag.empty())
    stops_of_chats_.texts.push_back(std::move(tag));
  return dialogue;
}

Request GeneratingModel::request_for(TokenIds prompt, bool is_chat) const {
  const int64_t limit =
      new_token_limit(prompt, settings_.new_tokens(is_chat), placement_.stored.architecture);
  if (const int64_t most = placement_.config.cache_tokens.value_or(INT64_MAX);
      std::ssize(prompt) + limit > most) {
    throw InputError(
        "the prompt has {}, and with {} new ones it can never fit in --cache-tokens {}. Raise "
        "that, "
        "or lower --max-new-tokens",
        counted(std::ssize(prompt), "token"), limit, most);
  }
  return {.prompt = std::move(prompt),
          .answers = settings_.answers,
          .limit = limit,
          .is_chat = is_chat};
}

void GeneratingModel::prepare(const GenerationWork& work, bool streams_text) {
  generator_.reset();
  GenerationBounds bounds;
  if (engine_) {
    bounds = builder_.plan_generation(placement_, work, *engine_);
  } else {
    const RunPlan plan = builder_.plan(placement_, Work::on(work));
    engine_ = builder_.start(plan);
    placement_.memory = plan.placement.memory;
    bounds = plan.generation.value();
  }
  builder_.job().enter("during inference");
  GeneratorOptions options{.position = placement_.pipeline_position(),
                           .blocks = {0, std::ssize(engine_->model())},
                           .bounds = bounds,
                           .sampling = settings_.sampling,
                           .stops = stops_,
                           .stops_of_chats = stops_of_chats_,
                           .tokenizer = tokenizer_ ? &*tokenizer_ : nullptr};
  if (streams_text) options.on_text = std::bind_front(&Observer::text_generated, &observer_);
  generator_.emplace(*engine_, placement_.stored.architecture, std::move(options));
}

void GeneratingModel::answer(const RequestSource& source, const AnswerSink& sink) {
  answer_in_order(generator_.value(), builder_.job(), source, sink);
}

std::vector<GeneratedAnswer> GeneratingModel::answer(const Request& request) {
  if (request.limit < settings_.new_tokens(request.is_chat)) {
    observer_.note(formatted("this model's {} positions allow only {}",
                             placement_.stored.architecture.max_positions,
                             counted(request.limit, "new token")));
  }
  std::optional<Request> waiting = request;
  std::vector<GeneratedAnswer> all;
  answer([&] { return std::exchange(waiting, {}); },
         [&](std::vector<GeneratedAnswer> answers) { all = std::move(answers); });
  return all;
}

}  // namespace zerotrain
