#include "runtime/run/fit_check.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "device/host_memory.h"
#include "runtime/config/engine_config.h"
#include "runtime/config/flags.h"
#include "runtime/config/memory_config.h"
#include "runtime/planner/fit.h"

namespace zerotrain {
namespace {

// The least that any rank has. What the ranks hold already is part of a footprint, so it counts as
// free.
Capacity measure_capacity(const Config& config, const Device& device, Job& job) {
  const DeviceKind kind = device.kind();
  const int64_t held = job.local_size() * std::min(peak_resident_memory(), idle_host_bytes(kind));
  const Json own = {
      read_size_flag(config, "gpu-memory")
          .value_or(kind.gpu ? device.free_bytes() + idle_device_bytes(kind) : INT64_MAX),
      read_size_flag(config, "host-memory").value_or(available_host_memory() + held)};
  Capacity least{INT64_MAX, INT64_MAX};
  for (const std::string& text : job.exchange(own.dump())) {
    const Json theirs = Json::parse(text);
    least = {std::min<int64_t>(*least.device, theirs[0]),
             std::min<int64_t>(*least.host, theirs[1])};
  }
  return least;
}

// NCCL may put buffers there for GPUs that cannot reach each other directly. How much depends on
// its version, so this only warns.
void check_shared_memory(const DeviceKind& device, int local_ranks, Log& log) {
  const int64_t available = free_shared_memory().value_or(INT64_MAX);
  if (!device.gpu || local_ranks == 1 || available >= local_ranks * kNcclSharedBytesARank) return;
  log.warning(
      formatted("/dev/shm has only {} free, which may be too little for NCCL on {}. If it fails, "
                "start the container with --shm-size 1g or more",
                human_bytes(available), counted(local_ranks, "rank")));
}

void apply(const Suggestion& suggestion, Config& config, Setup& setup, BatchShape& batch) {
  Log unheard;  // it has all been said, or is about to be
  for (const auto& [key, value] : suggestion.changes)
    config.impose(key, value, "--auto-fit", unheard);
  ZeroOptions& zero = setup.engine_options.zero;
  zero.stage = static_cast<int>(config.integer("zero_optimization.stage", zero.stage));
  read_weight_placement(config, zero, unheard);
  read_training_placement(config, setup.engine_options, unheard);
  batch = read_batch_shape(config, setup.grid, unheard);
}

// The greatest --seq-len that fits, below the longest record's; nothing if there is none.
std::optional<int64_t> length_that_fits(Workload workload, MemorySettings settings,
                                        const Capacity& capacity, const Dataset& dataset,
                                        bool packing) {
  const Provenance& provenance = dataset.provenance();
  int64_t length = 0;
  workload.most_tokens_in = [&](int64_t samples) {
    return packing || provenance.has_text ? samples * length
                                          : dataset.most_tokens_if_cut(samples, length);
  };
  FootprintEstimator estimator(std::move(workload));
  settings.zero.live_parameters = 0;
  if (!settings.zero.accumulation_dtype) settings.zero.accumulation_dtype = settings.zero.dtype;
  int64_t fits = 1;
  int64_t too_long = provenance.longest.empty() ? 0 : provenance.longest.front().tokens;
  while (too_long - fits > 1) {
    length = std::midpoint(fits, too_long);
    (capacity.holds(estimator.estimate(settings)) ? fits : too_long) = length;
  }
  return fits > 1 ? std::optional(fits) : std::nullopt;
}

}  // namespace

void check_fit(Config& config, Setup& setup, BatchShape& batch, const Dataset& dataset, Job& job,
               Log& log) {
  const bool auto_fit = config.boolean(flag_key("auto-fit"), false);
  const bool insists = config.boolean(flag_key("no-fit-check"), false);
  const Capacity capacity = measure_capacity(config, *setup.device, job);
  const int local_ranks = job.local_size();
  check_shared_memory(setup.device->kind(), local_ranks, log);
  // All ranks must come to the same verdict, so all reckon with the fullest host.
  int most_local_ranks = 1;
  for (const std::string& count : job.exchange(std::to_string(local_ranks)))
    most_local_ranks = std::max(most_local_ranks, std::stoi(count));
  FootprintEstimator estimator(
      {setup.architecture, setup.parallelism, setup.device->kind(), most_local_ranks,
       std::bind_front(&Dataset::most_tokens_in, &dataset), setup.weights.has_value()});
  const auto settings = [&] {
    return MemorySettings{setup.engine_options.zero, setup.engine_options.recompute, batch,
                          setup.tuning};
  };
  const auto judge_settings = [&] { return judge(estimator, settings(), capacity); };

  Verdict verdict = judge_settings();
  const Suggestion* same = verdict.fastest_equivalent();
  const bool can_fit = same != nullptr;
  if (can_fit && (auto_fit || (verdict.short_for_sums && !insists))) {
    log.note(formatted("{} takes {} ({})",
                       auto_fit ? "--auto-fit" : "to make room for the gradients' sums, this run",
                       same->describe(), same->flags()));
    apply(*same, config, setup, batch);
    verdict = judge_settings();
  }
  if (verdict.fits || insists) {
    ZeroOptions& zero = setup.engine_options.zero;
    zero.live_parameters = verdict.live_parameters;
    zero.accumulates = batch.accumulation > 1;
    if (!zero.accumulation_dtype &&
        verdict.accumulation_dtype.value_or(DType::kFp32) != DType::kFp32)
      log.note("there is no room to sum the gradients in fp32");
    zero.accumulation_dtype = verdict.accumulation_dtype;
    record_gradient_sums(config, zero, log);
  }
  if (verdict.fits) return;
  if (insists) return log.warning("this run is not expected to fit: " + verdict.reason);
  const std::optional<int64_t> length =
      length_that_fits(estimator.workload(), settings(), capacity, dataset,
                       config.boolean(flag_key("packing"), false));
  if (length) {
    verdict.reason += formatted(
        " It would fit with --seq-len {}, which cuts longer records, or with --too-long drop as "
        "well leaves them out. {}.",
        *length, dataset.provenance().describe_longer_than(*length).value());
  }
  const std::string explanation =
      formatted("{}\n{}--no-fit-check tries anyway.", explain(verdict),
                can_fit ? "--auto-fit takes the first that trains the same; " : "");
  if (length) throw RecordsTooLong(explanation, *length);
  throw CapacityError("{}", explanation);
}

}  // namespace zerotrain
