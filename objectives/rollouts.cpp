#include "objectives/rollouts.h"

#include <numeric>

#include "core/random.h"
#include "data/encoding/prompts.h"
#include "generation/dispatch.h"
#include "kernels/decoding/ops.h"

namespace zerotrain {
namespace {

// The planned bounds are for the longest prompts, and perhaps for many held-out ones.
GenerationBounds no_larger_than_needed(GenerationBounds bounds, std::span<const Request> requests) {
  int64_t answers = 0;
  int64_t tokens = 0;
  for (const Request& request : requests) {
    answers += request.answers;
    tokens += std::ssize(request.prompt) + kPageTokens +
              request.answers * (request.limit + 3 * kPageTokens);
  }
  bounds.sequences = std::min(bounds.sequences, answers);
  bounds.cache_tokens = std::min(bounds.cache_tokens, round_up(tokens, kPageTokens));
  return bounds;
}

Json line_for(const AnsweredPrompt& prompt, const AnsweredPrompt::Answer& answer) {
  return {{"prompt", Json::parse(prompt.prompt)},
          {"prompt_ids", prompt.ids},
          {"completion", answer.text},
          {"completion_ids", answer.ids},
          {"logprobs", answer.logprobs},
          {"ended", answer.ended}};
}

}  // namespace

std::vector<AnsweredPrompt> Rollouts::answer(const Dataset& dataset,
                                             std::span<const int64_t> prompts) const {
  const GenerationSettings& settings = options_.settings;
  std::vector<AnsweredPrompt> answered;
  std::vector<Request> requests;
  for (const int64_t index : prompts) {
    const EncodedPrompt prompt = prompt_at(dataset, index);
    requests.push_back({std::ssize(requests), prompt.ids, settings.answers,
                        new_token_limit(prompt.ids, settings.new_tokens(prompt.is_chat), model_),
                        prompt.is_chat});
    answered.push_back({prompt.ids,
                        prompt.given.dump(),
                        {prompt.columns.begin(), prompt.columns.end()},
                        prompt.reference});
  }
  dataset.release_pages();

  GeneratorOptions generator = options_.generator;
  generator.bounds = no_larger_than_needed(generator.bounds, requests);
  generator.sampling.seed = KeyedRandom(generator.sampling.seed)
                                .with("answers")
                                .with(prompts.front())
                                .bits(options_.draws_anew ? engine_.progress().step : -1);
  // A GPU's allocator would otherwise keep the activations' memory beside the cache.
  Device& device = engine_.memory_tracker().device();
  device.release_cached_memory();
  for (std::vector<GeneratedAnswer>& answers :
       answer_all(engine_, model_, std::move(generator), std::move(requests))) {
    for (const GeneratedAnswer& answer : answers)
      answered[answer.request].answers.push_back({answer, as_valid_utf8(answer.text)});
  }
  device.release_cached_memory();
  return answered;
}

StepBatch describe_answers(std::span<const AnsweredPrompt> prompts, bool with_lines) {
  StepBatch step;
  double longest = 0;
  double cut_off = 0;
  double log_probability = 0;
  for (const AnsweredPrompt& prompt : prompts) {
    for (const AnsweredPrompt::Answer& answer : prompt.answers) {
      const int64_t length = std::ssize(prompt.ids) + std::ssize(answer.ids);
      step += {1, length, std::ssize(answer.ids), length * length};
      longest = std::max(longest, static_cast<double>(answer.ids.size()));
      cut_off += answer.ended ? 0 : 1;
      log_probability =
          std::accumulate(answer.logprobs.begin(), answer.logprobs.end(), log_probability);
      if (with_lines) step.completions.push_back(line_for(prompt, answer));
    }
  }
  const auto answers = static_cast<double>(step.sequences);
  const auto tokens = static_cast<double>(step.targets);
  step.metrics = {{"mean_completion_length", tokens / answers},
                  {"max_completion_length", longest},
                  {"frac_cut_off", cut_off / answers},
                  {"entropy", -log_probability / tokens}};
  return step;
}

}  // namespace zerotrain
