// The micro-batch size, accumulation steps and global batch size, related as in DeepSpeed.
#include "runtime/config/decide.h"

namespace zerotrain {
namespace {

[[noreturn]] void reject_global_batch(const RunConfig& config, int64_t ranks) {
  const int64_t total = *config.global_batch;
  const std::optional<int64_t> micro = config.micro_batch.if_given();
  const std::optional<int64_t> accumulation = config.grad_accum.if_given();
  const int64_t unit = micro.value_or(1) * accumulation.value_or(1) * ranks;
  const std::string factors =
      formatted("{}{}{}", micro ? formatted("micro-batch {} x ", *micro) : "",
                accumulation ? formatted("accumulation {} x ", *accumulation) : "",
                counted(ranks, "data-parallel rank"));
  if (micro && accumulation) {
    const int64_t per_pass = *micro * ranks;
    const std::string other = total % per_pass == 0
                                  ? formatted("To keep this batch size, set {} to {}. ",
                                              config.grad_accum.key(), total / per_pass)
                                  : "";
    config.global_batch.reject(
        formatted("{} make {}. {}To train with a batch of {}, set {} to that or to \"auto\"",
                  factors, unit, other, unit, config.global_batch.key()));
  }
  std::vector<std::string> nearest = {std::to_string(round_up(total, unit))};
  if (total > unit) nearest.insert(nearest.begin(), std::to_string(total / unit * unit));
  config.global_batch.reject(formatted("it must be a multiple of {} ({}). The nearest is {}", unit,
                                       factors, alternatives(nearest)));
}

// Keeps a resumed run's global batch on any number of ranks, without enlarging the micro-batch. If
// the ranks do not divide the global batch evenly, some ranks get fewer samples.
BatchShape keep_batch(RunConfig& config, const Grouping& kept, int64_t ranks, Log& log) {
  const int64_t rank_batch = ceil_div(kept.step_samples(), ranks);
  int64_t micro = std::min(config.micro_batch.value_or(kept.shape.micro_batch), rank_batch);
  while (rank_batch % micro != 0) --micro;
  if (config.kept_batch && ranks != kept.shape.data_ranks && !config.global_batch.given()) {
    log.note(
        formatted("a step still takes {}, now on {} with --micro-batch {} and --grad-accum {}. "
                  "--set {}=N changes that",
                  counted(kept.step_samples(), "sample"), counted(ranks, "data-parallel rank"),
                  micro, rank_batch / micro, config.global_batch.key()));
  }
  config.micro_batch.set(micro);
  config.grad_accum.set(rank_batch / micro);
  config.global_batch.set(kept.step_samples());
  return {micro, rank_batch / micro, ranks};
}

// TRL's batch sizes count answers, and ours count prompts.
BatchShape batch_of_answers(RunConfig& config, int64_t ranks, Log& log) {
  const int64_t answers = config.answers_on_a_rank.value() * ranks;
  const int64_t group = *config.num_generations;
  if (answers % group != 0) {
    throw InputError(
        "per_device_train_batch_size x gradient_accumulation_steps x {} make {}, which must be a "
        "multiple of num_generations, {}",
        counted(ranks, "rank"), counted(answers, "answer"), group);
  }
  return keep_batch(config, {.shape = {1, 1, ranks}, .samples = answers / group}, ranks, log);
}

}  // namespace

BatchShape decide_batch(RunConfig& config, const MeshPosition& position, Log& log) {
  if (const int64_t ranks = position.samples.size;
      config.answers_on_a_rank &&
      (!config.kept_batch || config.kept_batch->shape.data_ranks == ranks))
    return batch_of_answers(config, ranks, log);
  if (config.kept_batch) return keep_batch(config, *config.kept_batch, position.samples.size, log);
  BatchShape shape{config.micro_batch.value_or(1), config.grad_accum.value_or(1),
                   position.samples.size};
  const int64_t total = config.global_batch.value_or(shape.global_batch());
  if (total != shape.global_batch()) {
    const bool has_both = config.micro_batch.given() && config.grad_accum.given();
    const bool by_flag = config.micro_batch.is_by_flag() || config.grad_accum.is_by_flag();
    if (!has_both && total % shape.global_batch() == 0) {
      (config.micro_batch.given() ? shape.accumulation : shape.micro_batch) =
          total / shape.global_batch();
    } else if (has_both && total == shape.global_batch() * position.tensor.size) {
      log.note(formatted(
          "{} {} counts every rank, as DeepSpeed does; a tensor-parallel group shares its "
          "samples, so a step takes {}",
          config.global_batch.key(), total, shape.global_batch()));
    } else if (has_both && by_flag && !config.global_batch.is_imposed()) {
      config.global_batch.impose(shape.global_batch(),
                                 config.micro_batch.is_by_flag() ? "--micro-batch" : "--grad-accum",
                                 log);
    } else {
      reject_global_batch(config, position.samples.size);
    }
  }
  config.micro_batch.set(shape.micro_batch);
  config.grad_accum.set(shape.accumulation);
  config.global_batch.set(shape.global_batch());
  return shape;
}

}  // namespace zerotrain
