#include <cmath>

#include "runtime/answering/prompt_job.h"
#include "runtime/commands/commands.h"
#include "runtime/setup/data_source.h"
#include "runtime/setup/reference_model.h"

namespace zerotrain {
namespace {

Json score_answers(const RunConfig& config, Job& job, Observer& observer) {
  const Scorer scorer = *config.metric;
  GeneratingModel model(config, job, observer);
  model.prompter().tokenizer();
  PromptJob prompts(config, model, job, observer, [&](const EncodedPrompt& prompt) {
    check_can_score_by(scorer, prompt.reference);
  });
  int64_t right = 0;
  int64_t solved = 0;
  int64_t cut_off = 0;
  prompts.run(0, [&](const EncodedPrompt& prompt, const std::vector<GeneratedAnswer>& answers) {
    const int64_t own = std::ranges::count_if(answers, [&](const GeneratedAnswer& answer) {
      return is_right(scorer, as_valid_utf8(answer.text), *prompt.reference);
    });
    right += own;
    solved += own > 0 ? 1 : 0;
    cut_off += std::ranges::count(answers, false, &Completion::ended);
  });
  const auto count = static_cast<double>(prompts.prompts());
  const int64_t each = model.prompter().settings().answers;
  return exchange_json(
      job, {{"accuracy", static_cast<double>(right) / count / static_cast<double>(each)},
            {"pass_at_n", static_cast<double>(solved) / count},
            {"num_generations", each},
            {"samples", prompts.prompts()},
            {"cut_off", cut_off},
            {"peak_memory_bytes", model.peak_memory_bytes()}})[0];
}

}  // namespace

Json evaluate(const RunConfig& config, Job& job, Observer& observer) {
  config.data.require();
  if (config.metric.given()) return score_answers(config, job, observer);
  if (const ObjectiveTraits& objective = traits_of(*config.objective);
      objective.takes_rewards || objective.takes_teacher)
    config.objective.reject(
        "it is only for train. Add --metric to score answers, or --objective sft for the loss on "
        "the data");
  refuse_all("it is for generating answers. Add --metric exact or --metric number", config.chat,
             config.system, config.max_new_tokens, config.num_generations, config.temperature,
             config.top_k, config.top_p, config.min_p, config.repetition_penalty, config.stop,
             config.max_sequences, config.cache_tokens);
  const EngineBuilder builder(config, job, observer);
  const Placement placement = builder.place(Purpose::kInference);
  const ObjectiveTraits& objective = placement.objective.traits();
  if (objective.takes_reference && !config.reference.given())
    config.objective.reject(
        "it compares the model with a reference model. Name that with --reference");
  const Dataset dataset = DataSource(config, placement.stored, builder.host_cores(), job)
                              .open(config.data, Use::kHeldOut, job, observer);
  const RunPlan plan = builder.plan(placement, Work::on(dataset));
  observer.note(formatted("evaluating {}; {}", plan.placement.summary(), plan.describe_passes()));

  DatasetSource source(placement.objective, plan.evaluation_batches(dataset),
                       placement.position.samples.rank);
  ReferenceModel(plan, {ReferenceModel::Need::for_epoch_of(source)}, nullptr, builder)
      .score_with_its_own_engine();
  const std::unique_ptr<EngineCore> engine = builder.start(plan);
  job.enter("during inference");
  Json result = source.evaluate(*engine, nullptr).value();
  if (objective.has_perplexity) result["perplexity"] = std::exp(result["loss"].get<double>());
  result.update({{"samples", source.objective().sample_count(dataset.total())},
                 {"target_tokens", dataset.total().targets},
                 {"peak_memory_bytes", engine->memory_tracker().peak_device_bytes()}});
  return result;
}

}  // namespace zerotrain
