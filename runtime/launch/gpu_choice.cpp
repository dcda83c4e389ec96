#include "runtime/launch/gpu_choice.h"

#include "comm/job/store.h"
#include "device/timeline.h"
#include "runtime/launch/host_filter.h"

namespace zerotrain {
namespace {

// The GPUs that --include or --exclude lists, in a job that has no hostfile.
std::vector<int> listed_gpus(const HostFilter& filter) {
  const std::vector<std::string> hosts = filter.hosts();
  if (hosts.size() > 1 || !std::ranges::all_of(hosts, is_this_host))
    filter.reject("other hosts need --hostfile. List this host's GPUs, as in 0,2");
  const auto gpus = filter.gpus_of(hosts.empty() ? "" : hosts.front());
  if (filter.excludes() && gpus && gpus->empty())
    filter.reject("that leaves nothing to run on. List this host's GPUs, as in 0,2");
  return gpus.value_or(std::vector<int>());
}

std::vector<Gpu> candidates_for(const GpuRequest& request) {
  const GpuSurvey survey = survey_gpus();
  const char* flag = request.excludes ? "--exclude" : "--include";
  if (request.narrows() && survey.visible.empty()) {
    throw InputError("{} needs a GPU, and {}", request.only_free ? "--auto-free-gpus" : flag,
                     survey.obstacle);
  }
  if (request.listed.empty()) return survey.visible;
  std::vector<Gpu> listed;
  std::vector<Gpu> others = survey.visible;
  std::vector<int> visible(survey.visible.size());
  std::ranges::transform(survey.visible, visible.begin(), &Gpu::index);
  for (const int index : request.listed) {
    const auto gpu = std::ranges::find(others, index, &Gpu::index);
    if (gpu == others.end()) {
      throw InputError(
          "{} names GPU {}, but this host and CUDA_VISIBLE_DEVICES allow only {}, as nvidia-smi "
          "numbers them",
          flag, index, join(visible));
    }
    listed.push_back(*gpu);
    others.erase(gpu);
  }
  if (request.excludes && others.empty())
    throw InputError("--exclude leaves none of the GPUs {}. Leave out fewer", join(visible));
  return request.excludes ? others : listed;
}

// Makes one attempt to claim GPUs. `usage` gets a line for each GPU that was considered.
GpuChoice take_gpus(const GpuRequest& request, std::optional<int> wanted, int unit,
                    std::string& usage) {
  const std::vector<Gpu> candidates = candidates_for(request);
  // Jobs choose one at a time. Otherwise two that start together might each get half of what they
  // need.
  Descriptor turn;
  poll_until([&] { return (turn = claim_name("zerotrain-gpu-choice")).valid(); }, 2);
  GpuChoice choice;
  for (const Gpu& gpu : candidates) {
    if (wanted == std::ssize(choice.gpus)) break;
    Descriptor claim = claim_name("zerotrain-" + gpu.uuid);
    const bool idle = gpu.used_bytes && *gpu.used_bytes < request.free_below_bytes;
    usage += formatted("\n  {}: {}", gpu.describe(),
                       !idle           ? "busy"
                       : claim.valid() ? "free"
                                       : "taken by another zerotrain job");
    if (request.only_free && !(idle && claim.valid())) continue;
    choice.gpus.push_back(gpu);
    choice.claims.push_back(std::move(claim));
  }
  if (request.only_free) {
    const bool enough = std::ssize(choice.gpus) >= wanted.value_or(unit);
    choice.gpus.resize(enough ? wanted.value_or(std::ssize(choice.gpus) / unit * unit) : 0);
    choice.claims.resize(choice.gpus.size());
  }
  return choice;
}

}  // namespace

GpuRequest::GpuRequest(const RunConfig& config)
    : listed(listed_gpus(HostFilter(config))),
      excludes(config.exclude.given()),
      wait_seconds(config.wait_for_gpus.value_or(0)) {
  only_free =
      wait_seconds > 0 || *(*config.device == DeviceChoice::kCpu
                                ? config.auto_free_gpus
                                : config.auto_free_gpus.or_from_environment("AUTO_FREE_GPUS"));
  if (only_free) {
    free_below_bytes = *config.free_gpu_mem_mb.or_from_environment("FREE_GPU_MEM_MB") << 20;
  } else {
    config.free_gpu_mem_mb.refuse("it needs --auto-free-gpus");
  }
}

GpuChoice choose_gpus(const GpuRequest& request, std::optional<int> wanted, int unit,
                      Observer& observer) {
  const double start = seconds_now();
  for (bool first = true;; first = false) {
    std::string usage;
    GpuChoice choice = take_gpus(request, wanted, unit, usage);
    if (!request.only_free || !choice.gpus.empty()) return choice;
    const std::string need =
        formatted("{} with under {} MiB in use", counted(wanted.value_or(unit), "GPU"),
                  request.free_below_bytes >> 20);
    if (seconds_now() - start >= request.wait_seconds) {
      throw Error("too few GPUs are free{}; this job needs {}:{}\n{}, or raise --free-gpu-mem-mb",
                  first ? "" : " after " + human_seconds(request.wait_seconds), need, usage,
                  first ? "Wait for them with --wait-for-gpus 2h" : "Wait longer");
    }
    if (first)
      observer.note(formatted("waiting up to {} for {}:{}", human_seconds(request.wait_seconds),
                              need, usage));
    if (poll_until([&] { return observer.stop_requests() > 0; },
                   std::min(1.0, request.wait_seconds)))
      throw Interrupted("stopped on request while waiting for GPUs");
  }
}

}  // namespace zerotrain
