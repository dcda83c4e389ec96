#include "api/generation.h"

#include "core/random.h"
#include "generation/dispatch.h"
#include "runtime/setup/prompter.h"

namespace zerotrain {
namespace {

void check_options(const GenerationOptions& options) {
  const SamplingOptions& sampling = options.sampling;
  const bool is_valid = options.max_new_tokens >= 1 && options.num_generations >= 1 &&
                        sampling.repetition_penalty > 0 && sampling.temperature >= 0 &&
                        sampling.top_k >= 0 && sampling.top_p > 0 && sampling.top_p <= 1 &&
                        sampling.min_p >= 0 && sampling.min_p <= 1;
  if (is_valid) return;
  throw InputError(
      "generate needs max_new_tokens and num_generations of at least 1, repetition_penalty and "
      "top_p "
      "above 0, top_p and min_p of at most 1, and no negative option");
}

}  // namespace

// Every rank gets all replicas' prompts, since a pipeline may span replicas.
std::vector<Completion> generate_with(EngineCore& engine, const EngineBuilder& builder,
                                      const Placement& placement, std::span<const TokenIds> prompts,
                                      const GenerationOptions& options) {
  if (!placement.is_language_model()) throw InputError("generate needs a language model");
  check_options(options);
  Job& job = builder.job();
  const MeshPosition& position = placement.position;
  const Architecture& model = placement.stored.architecture;
  const std::vector<Json> of_ranks =
      exchange_json(job, position.leads() ? Json(prompts) : Json::array());
  const int leader = position.samples.rank * position.samples.stride;
  GenerationWork work = generation_work_of(placement.config, options.sampling);
  work.borrows_engine = true;
  std::vector<Request> requests;
  Range own;
  for (int rank = 0; rank < job.size(); ++rank) {
    if (rank == leader) own = Range{0, std::ssize(of_ranks[rank])}.shifted(std::ssize(requests));
    for (const TokenIds prompt : of_ranks[rank]) {
      const int64_t limit = new_token_limit(prompt, options.max_new_tokens, model);
      work.add(std::ssize(prompt), limit, options.num_generations);
      requests.push_back({std::ssize(requests), prompt, options.num_generations, limit});
    }
  }
  std::vector<Completion> completions;
  if (requests.empty()) return completions;

  job.enter("during generation");
  GeneratorOptions settings{.position = placement.pipeline_position(),
                            .blocks = placement.blocks_in_generation(),
                            .bounds = builder.plan_generation(placement, work, engine),
                            .sampling = options.sampling};
  settings.sampling.seed = KeyedRandom(options.sampling.seed).bits(engine.progress().step);
  settings.stops.ids =
      options.stop_ids ? *options.stop_ids : placement.stored.describe().stop_ids();
  const auto all = answer_all(engine, model, std::move(settings), std::move(requests));
  for (const std::vector<GeneratedAnswer>& answers : std::span(all).subspan(own.begin, own.size()))
    completions.insert(completions.end(), answers.begin(), answers.end());
  return completions;
}

}  // namespace zerotrain
