#include "generation/generator.h"

#include <cmath>

namespace zerotrain {
namespace {

// On a GPU the host reads a sequence's tokens only this many at a time, so that it can launch
// passes ahead. A sequence that has ended may therefore get a few tokens more, which are dropped.
constexpr int64_t kTokensBetweenReads = 8;

std::vector<int64_t> rope_limits_of(const Architecture& model) {
  std::vector<int64_t> limits;
  for (const Rope& rope : model.rope) {
    if (rope.short_context) limits.push_back(*rope.short_context);
  }
  return limits;
}

// Where the first of the stop texts begins, looking no earlier than the last `added` bytes allow.
size_t find_stop(std::string_view text, size_t added, const std::vector<std::string>& stops) {
  size_t first = std::string_view::npos;
  for (const std::string& stop : stops)
    first =
        std::min(first, text.find(stop, text.size() - std::min(text.size(), added + stop.size())));
  return first;
}

// The size of the text, without an end that may turn out to begin a stop text.
size_t certain_size(std::string_view text, const std::vector<std::string>& stops) {
  size_t size = text.size();
  for (const std::string& stop : stops) {
    size_t from = text.size() - std::min(text.size(), stop.size());
    while (!stop.starts_with(text.substr(from))) ++from;
    size = std::min(size, from);
  }
  return size;
}

}  // namespace

int64_t new_token_limit(std::span<const int32_t> prompt, int64_t wanted,
                        const Architecture& model) {
  if (prompt.empty() || std::ranges::min(prompt) < 0 ||
      std::ranges::max(prompt) >= model.vocabulary)
    throw InputError(
        "a prompt must give at least one token, and only tokens of the model's vocabulary");
  const int64_t left = model.max_positions - std::ssize(prompt) + 1;
  if (model.extrapolates || wanted <= left) return wanted;
  if (left < 1)
    throw InputError("the prompt has {} tokens, and this model has only {} positions",
                     prompt.size(), model.max_positions);
  return left;
}

Generator::Generator(EngineCore& engine, const Architecture& model, GeneratorOptions options)
    : options_(std::move(options)),
      reads_every_tick_(engine.device().is_cpu()),
      scheduler_(options_.bounds, options_.position.stages.size, rope_limits_of(model)),
      pipeline_(engine, {options_.position, options_.blocks, options_.bounds, options_.sampling,
                         model.vocabulary, kTokensBetweenReads * options_.position.stages.size}) {}

std::vector<GeneratedAnswer> Generator::advance() {
  std::vector<GeneratedAnswer> finished;
  const auto read = [&] {
    for (const GenerationPipeline::Token& token : pipeline_.read()) {
      if (std::optional<GeneratedAnswer> answer = append(token))
        finished.push_back(std::move(*answer));
    }
  };
  for (int64_t tick = 0; tick < kTokensBetweenReads * options_.position.stages.size; ++tick) {
    ScheduledPass pass = scheduler_.next_pass();
    const bool is_idle = !pass.has_tokens() && pipeline_.is_idle();
    pipeline_.tick(std::move(pass));
    if (is_idle) break;
    if (reads_every_tick_) read();
  }
  read();
  return finished;
}

std::optional<GeneratedAnswer> Generator::append(const GenerationPipeline::Token& token) {
  GrowingSequence& sequence = *token.sequence;
  if (sequence.is_finished) return std::nullopt;
  if (std::isnan(token.logprob))
    throw Error("the model's logits are NaN. Try --dtype bf16 or fp32");
  const Request& request = *sequence.request;
  const StopConditions& stops = request.is_chat ? options_.stops_of_chats : options_.stops;
  sequence.tokens.push_back(token.id);
  sequence.logprobs.push_back(token.logprob);

  std::string& text = sequence.text;
  const size_t shown = options_.on_text ? certain_size(text, stops.texts) : 0;
  bool ended = std::ranges::count(stops.ids, token.id) > 0;
  if (!ended && options_.tokenizer != nullptr &&
      !(options_.hides_special_tokens && options_.tokenizer->is_special(token.id))) {
    const std::string added = options_.tokenizer->decode({&token.id, 1});
    const size_t stop = find_stop(text += added, added.size(), stops.texts);
    ended = stop != std::string::npos;
    if (ended) text.resize(stop);
  }
  sequence.is_finished = ended || std::ssize(sequence.logprobs) == request.limit;
  if (options_.on_text) {
    const size_t end = sequence.is_finished ? text.size() : certain_size(text, stops.texts);
    if (end > shown) options_.on_text(std::string_view(text).substr(shown, end - shown));
  }
  if (!sequence.is_finished) return std::nullopt;
  TokenIds ids(sequence.tokens.begin() + std::ssize(request.prompt), sequence.tokens.end());
  return GeneratedAnswer{{std::move(ids), std::move(sequence.logprobs), ended},
                         request.number,
                         sequence.answers.begin,
                         std::move(text)};
}

}  // namespace zerotrain
