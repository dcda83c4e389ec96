#include "runtime/training/training_plan.h"

#include <cmath>

#include "runtime/config/decide.h"
#include "runtime/config/inheritance.h"
#include "runtime/launch/agreement.h"
#include "runtime/output/trained_model.h"
#include "runtime/setup/data_source.h"
#include "runtime/setup/frozen_model.h"
#include "runtime/training/deepspeed_settings.h"
#include "runtime/training/resume.h"

namespace zerotrain {
namespace {

bool has_dropout(const Placement& placement) {
  return placement.stored.architecture.dropout.any() ||
         (placement.lora() && placement.lora()->dropout > 0);
}

// Whether the run itself chooses which tokens' rows train: from the data, or as its checkpoint did.
bool chooses_token_rows(const Placement& placement) {
  const std::optional<Adapter>& given = placement.stored.adapter;
  return placement.lora() && !placement.config.trainable_tokens.given() &&
         (!given || given->options.token_rows.empty());
}

// Returns the placement with the choices that the checkpoint's run made. Throws InputError unless
// it has the model that the checkpoint's run trained.
Placement as_resumed(Placement placement, const Checkpoint& checkpoint) {
  if (const Path adapter = checkpoint.model_folder() / kAdapterConfig;
      chooses_token_rows(placement) && exists(adapter)) {
    TokenRowIds rows = read_token_rows(adapter, placement.stored.architecture);
    placement = with_token_rows(std::move(placement), std::move(rows));
  }
  const ModelDescription description = describe_trained_model(placement);
  if (placement.stored.trained_from) adopt_base_of(checkpoint, placement.stored);
  check_same_model(checkpoint, description, placement.stored);
  adopt_base_of(checkpoint, placement.stored);
  check_same_optimizer(checkpoint, placement.optimizer);
  // Passes of another size would round differently, so the run keeps the checkpoint's sizes. But a
  // user who changes the batch may want to use less memory.
  if (const auto& saved = checkpoint.manifest().data.grouping;
      saved && saved->shape == placement.memory.batch && !placement.config.pass_tokens.given()) {
    placement.config.pass_tokens.set(saved->bounds.tokens);
    placement.generation_before = checkpoint.manifest().data.generation;
    if (saved->bounds.fills()) placement.config.tile_tokens.decide(saved->bounds.tile_tokens);
  }
  if (const EngineProgress& saved = checkpoint.manifest().engine; saved.head_rows) {
    placement.config.head_rows.decide(*saved.head_rows);
    placement.attention_before = saved.attention;
  }
  placement.memory.wanted = wanted_passes(placement.config);
  return placement;
}

// Makes the prompts' source refuse, by its line, a record that could not be answered or scored.
Prompter prompter_for(const Placement& placement, DataSource& source) {
  const std::vector<RewardSpec>& rewards = placement.objective.rewards;
  Prompter prompter(placement, placement.objective.rollouts.value());
  if (std::ranges::any_of(rewards, &RewardSpec::reads_text)) prompter.tokenizer();
  source.take_prompts([prompter, rewards](const EncodedPrompt& prompt) {
    prompter.request_for(prompt.ids, prompt.is_chat);
    for (const RewardSpec& reward : rewards) {
      if (reward.kind == RewardSpec::Kind::kScorer)
        check_can_score_by(reward.scorer, prompt.reference);
    }
  });
  return prompter;
}

TrainingData read_data(const Placement& placement, const std::optional<Checkpoint>& checkpoint,
                       const RunOptions& options, const EngineBuilder& builder) {
  Job& job = builder.job();
  const RunConfig& config = placement.config;
  job.enter("while the data was read");
  DataSource source(config, placement.stored, builder.host_cores(), job);
  // A template that prints the date must give the same samples on the day of a resume.
  if (checkpoint)
    source.options.clock = checkpoint->manifest().data.clock.value_or(source.options.clock);
  // A hub dataset stays at the checkpoint's commit, unless the user asks for new data.
  if (checkpoint && options.changed_data == ChangedData::kRefuse)
    source.commits = checkpoint->manifest().data.commits;
  std::optional<Prompter> prompter;
  if (placement.objective.rollouts) prompter = prompter_for(placement, source);
  TrainingData data{.training = source.training(job, builder.log()),
                    .chat_template = source.options.chat_template};
  data.left_out = describe_left_out(data.training, source.options);
  data.held_out = source.held_out(job, builder.log());
  data.commits = source.commits;
  if (!prompter) return data;
  data.prompts = prompter->empty_work();
  prompter->add_prompts(data.prompts, data.training, source.options.for_chat_template(),
                        builder.log());
  if (data.held_out)
    prompter->add_prompts(data.prompts, *data.held_out, source.options.for_chat_template(),
                          builder.log());
  data.prompter = std::move(prompter);
  return data;
}

// Describes the trained model, with the chat template and the stop tokens that it is trained on.
ModelDescription describe_with(const TrainingData& data, const Placement& placement) {
  ModelDescription description = describe_trained_model(placement);
  if (data.chat_template) {
    description.files[kChatTemplateFile] = *data.chat_template;
    description.files.erase(kToolsTemplateFile);
  }
  const Provenance& provenance = data.training.provenance();
  for (const std::optional<int32_t> id : {provenance.end_of_tool_call, provenance.end_of_turn}) {
    if (id) description.add_stop_token(*id);
  }
  return description;
}

// The steps left are counted from the position in the data, since a resumed run may have another
// batch size.
int64_t decide_total_steps(RunConfig& config, const TrainingPlan& plan, int64_t steps_on_a_batch,
                           Log& log) {
  if (config.max_steps.given()) {
    if (config.epochs.given())
      log.note("--max-steps decides the run's length, and --epochs does not");
    return *config.max_steps;
  }
  const auto& [epoch, sample] = plan.start.position;
  const int64_t per_epoch = ceil_div(plan.start.samples, *config.global_batch);
  const int64_t behind =
      (epoch + 1) * per_epoch - ceil_div(plan.start.samples - sample, *config.global_batch);
  const auto all =
      static_cast<int64_t>(std::ceil(config.epochs.decide() * static_cast<double>(per_epoch)));
  return plan.steps_done +
         std::max<int64_t>((all - behind) * steps_on_a_batch - plan.steps_done % steps_on_a_batch,
                           0);
}

// A resumed run must not change its teacher or its reference unawares.
Placement place_frozen_for(TrainingPlan& plan, Placement& trained, int64_t longest,
                           const EngineBuilder& builder) {
  Placement frozen = builder.place_frozen(trained);
  check_can_run_beside(frozen, trained, longest);
  trained.objective.shares_prefixes &= frozen.objective.shares_prefixes;
  plan.start.reference = fingerprint_of_weights(frozen);
  const RunConfig& config = trained.config;
  const RunConfig::Text& flag = config.teacher.given() ? config.teacher : config.reference;
  const std::string before = plan.checkpoint ? plan.checkpoint->manifest().data.reference : "";
  if (!before.empty() && before != plan.start.reference &&
      (!flag.given() || config.is_inherited(flag))) {
    throw InputError(
        "{0} is not the {1} that the checkpoint's run had. Name the one to go on with in --{1}",
        flag.value_or(*config.model), flag.flag().name);
  }
  return frozen;
}

// Plans the memory of the trained model, of its generation and of any frozen model together.
void plan_engines(TrainingPlan& plan, Placement placement, const EngineBuilder& builder) {
  const TrainingData& data = plan.data;
  Work work = data.prompter
                  ? Work::on_answers_to(data.prompts, placement,
                                        data.held_out ? data.held_out->size() : 0, plan.total_steps)
                  : Work::on(data.training, plan.total_steps);
  std::optional<Placement> frozen;
  if (placement.needs_frozen_model()) {
    const int64_t longest =
        std::max(work.most_tokens_in(1), data.held_out ? data.held_out->most_tokens_in(1) : 0);
    frozen = place_frozen_for(plan, placement, longest, builder);
    work.frozen = workload_of_frozen(*frozen);
  }
  plan.run = builder.plan(std::move(placement), work);
  if (frozen) plan.frozen = plan_beside(plan.run, std::move(frozen->stored));
  if (const std::optional<GenerationBounds>& bounds = plan.run.generation)
    plan.start.generation = {bounds->sequences, bounds->prefill_tokens, bounds->cache_tokens};
}

TrainingPlan plan_at_length(std::optional<int64_t> fitted_length, Placement placement,
                            TrainingPlan plan, const RunOptions& options,
                            const EngineBuilder& builder) {
  Log& log = builder.log();
  if (fitted_length) placement.config.seq_len.set(*fitted_length);
  const std::optional<Checkpoint>& checkpoint = plan.checkpoint;
  plan.data = read_data(placement, checkpoint, options, builder);
  const Dataset& dataset = plan.data.training;
  if (chooses_token_rows(placement) && !checkpoint && plan.deepspeed == nullptr) {
    TokenRowIds rows =
        rows_for(unlearnt_tokens(placement.stored, dataset), *placement.lora(), placement.stored);
    placement = with_token_rows(std::move(placement), std::move(rows));
  }
  plan.description = describe_with(plan.data, placement);

  RunConfig& config = placement.config;
  plan.start = {
      .fingerprint = dataset.fingerprint(),
      .samples = dataset.size(),
      .seed = checkpoint ? config.seed.decide(checkpoint->manifest().data.seed) : *config.seed,
      .shuffled = !*config.no_shuffle,
      .clock = dataset.provenance().clock,
      .commits = plan.data.commits,
      .fitted_length = fitted_length,
      .nominal_samples = 0};
  if (checkpoint) {
    const DataProgress& saved = checkpoint->manifest().data;
    plan.start.position = resumed_position(*checkpoint, plan.start, options.changed_data, log);
    plan.start.unscored_metrics = saved.unscored_metrics;
    plan.steps_done = checkpoint->manifest().engine.step;
    plan.start.nominal_samples = saved.nominal_samples.value_or(
        plan.steps_done * (saved.grouping ? saved.grouping->step_samples() : *config.global_batch));
  }
  if (plan.deepspeed != nullptr) {
    const DeepSpeedProgress& saved = plan.deepspeed->progress;
    plan.start.position = position_after(saved, plan.start, options.changed_data, log);
    plan.start.nominal_samples = saved.nominal_samples;
    plan.steps_done = saved.step;
  }
  plan.total_steps = decide_total_steps(config, plan, placement.objective.policy.iterations, log);
  const int64_t epoch_steps =
      ceil_div(plan.start.samples, *config.global_batch) * placement.objective.policy.iterations;
  for (RunConfig::Period* period : {&config.save_steps, &config.eval_steps})
    period->decide_period(epoch_steps, plan.total_steps);
  if (plan.deepspeed != nullptr) check_steps_are_left(*plan.deepspeed, plan.total_steps);
  if (checkpoint && plan.steps_done >= plan.total_steps &&
      has_other_samples(*checkpoint, plan.start)) {
    throw InputError(
        "{} has taken {}, so none is left for the new data. --max-steps counts them all: raise "
        "it, or give --epochs",
        checkpoint->folder().string(), counted(plan.steps_done, "step"));
  }
  if (checkpoint) {
    const std::optional<Dataset>& held_out = plan.data.held_out;
    resume_validation(plan.start, config, *checkpoint, options,
                      held_out
                          ? std::optional(validation_fingerprint(*held_out, placement.objective))
                          : std::nullopt,
                      builder.job(), log);
  }
  plan.validation = {config, plan.total_steps};
  plan_engines(plan, std::move(placement), builder);
  if (plan.has_given_up()) plan.total_steps = plan.steps_done;
  return plan;
}

// Under --too-long without --seq-len, a run whose records do not fit in memory takes the greatest
// length that does. It keeps that length when it is resumed, whatever memory it has then.
TrainingPlan plan_at_a_length_that_fits(const Placement& placement, const TrainingPlan& resumed,
                                        const RunOptions& options, const EngineBuilder& builder) {
  const std::optional<Checkpoint>& checkpoint = resumed.checkpoint;
  const bool may_fit = may_fit_length(placement.config);
  try {
    return plan_at_length(
        checkpoint && may_fit ? checkpoint->manifest().data.fitted_length : std::nullopt, placement,
        resumed, options, builder);
  } catch (const RecordsTooLong& refusal) {
    if (!may_fit) throw;
    builder.log().note(formatted("the memory holds samples of up to {} tokens", refusal.length));
    return plan_at_length(refusal.length, placement, resumed, options, builder);
  }
}

// Refuses a schedule whose learning rate reaches zero long before the run ends. A config's
// total_num_steps is often a little short, which does no harm.
void check_schedule_lasts(const TrainingPlan& plan) {
  constexpr int64_t kNegligibleShare = 10;
  constexpr double kNegligibleLrRatio = 1e-3;
  const RunConfig::Integer& end = plan.config().total_num_steps;
  const EngineOptions& engine = plan.run.engine;
  if (!end.given() || !engine.schedule) return;
  const int64_t past_the_end = plan.total_steps - std::max(*end + 1, plan.steps_done);
  OptimizerOptions last = engine.optimizer;
  engine.schedule(plan.total_steps, last);
  if (past_the_end <= 0 || past_the_end * kNegligibleShare < plan.total_steps - plan.steps_done ||
      last.learning_rate > kNegligibleLrRatio * engine.optimizer.learning_rate)
    return;
  end.reject(formatted(
      "this run has {} steps, and would learn nothing in the last {}. Raise it, or add --set "
      "{}=auto",
      plan.total_steps, past_the_end, end.key()));
}

}  // namespace

TrainingPlan plan_training(const RunConfig& config, const RunOptions& options,
                           const std::optional<Checkpoint>& checkpoint,
                           const DeepSpeedCheckpoint* deepspeed, const EngineBuilder& builder) {
  Job& job = builder.job();
  Placement placement = builder.place(Purpose::kTraining, checkpoint ? &*checkpoint : nullptr);
  if (checkpoint) placement = as_resumed(std::move(placement), *checkpoint);
  TrainingPlan resumed{.checkpoint = checkpoint, .deepspeed = deepspeed};
  if (deepspeed != nullptr) resumed.deepspeed_state = DeepSpeedState(*deepspeed, placement);
  TrainingPlan plan = plan_at_a_length_that_fits(placement, resumed, options, builder);
  check_schedule_lasts(plan);
  plan.settings = settings_to_record(config, plan.config());
  record_origin(plan.settings, checkpoint, deepspeed);
  check_same(plan.config().facts_to_agree_on(), job);  // with every "auto" decided
  // The batch sizes hold only for this many ranks. Several hosts need their own flags anyway.
  if (job.local_size() == job.size()) plan.run.placement.config.nproc.set(job.size());
  return plan;
}

void announce(const TrainingPlan& plan, const RunOptions& options, Log& log) {
  const Placement& placement = plan.placement();
  log.note("training " + placement.summary());
  if (has_dropout(placement) && plan.run.engine.dropout)
    log.note("dropout is applied; --no-dropout turns it off");
  if (chooses_token_rows(placement) && !placement.lora()->token_rows.empty()) {
    const bool adds_tokens = !placement.stored.new_ids.empty();
    log.note(formatted("the base has not learnt {}, so their rows train too: {}{}",
                       adds_tokens ? "some tokens" : "the chat template's tokens",
                       join(placement.lora()->token_rows.begin()->second),
                       adds_tokens ? "" : ". --trainable-tokens none turns that off"));
  }
  const Dataset& dataset = plan.data.training;
  if (plan.config().by_default.contains(plan.config().trainable_tokens.key()) &&
      placement.lora()->saved_modules.empty()) {
    if (const std::vector<int64_t> ids = unlearnt_tokens(placement.stored, dataset); !ids.empty()) {
      log.warning(formatted(
          "the base has not learnt the chat template's tokens, and as in TRL the adapter leaves "
          "their rows as they are, so the model may not stop. Add --trainable-tokens {}",
          join(ids, ",")));
    }
  }
  if (const int64_t context = placement.stored.architecture.max_positions;
      placement.lora() &&
      std::min(plan.config().seq_len.value_or(0), dataset.most_tokens_in(1)) > context) {
    log.note(
        formatted("an adapter cannot raise its base's max_position_embeddings of {}, so give "
                  "--seq-len again wherever it is used",
                  context));
  }
  const char* unit = placement.objective.sample_name();
  log.note(formatted("{} with {}; {} of {}; {}", counted(dataset.size(), unit),
                     counted(dataset.total().tokens, "token"), counted(plan.total_steps, "step"),
                     counted(*plan.config().global_batch, unit), plan.run.describe_passes()));
  if (const std::optional<GenerationSettings>& rollouts = placement.objective.rollouts) {
    log.note(formatted("each prompt gets {} of up to {}, at a temperature of {}",
                       counted(rollouts->answers, "answer"),
                       counted(rollouts->max_new_tokens.value(), "token"),
                       rollouts->sampling.temperature));
  }
  if (plan.frozen)
    log.note(formatted("the {} is {}", plan.config().teacher.given() ? "teacher" : "reference",
                       plan.frozen->placement.summary()));
  if (plan.checkpoint) {
    log.note(formatted("resuming from {}", plan.checkpoint->folder().string()));
  } else if (plan.deepspeed != nullptr) {
    announce_resume(*plan.deepspeed, plan.start, log);
    warn_of_other_settings(*plan.deepspeed, plan.run, plan.total_steps, log);
  } else if (options.resume) {
    log.note("there is no checkpoint to resume from; starting afresh");
  }
}

}  // namespace zerotrain
