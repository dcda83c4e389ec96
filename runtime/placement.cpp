#include "runtime/placement.h"

#include <ATen/Parallel.h>

#include <cstdlib>

#include "comm/cores.h"
#include "core/random.h"
#include "runtime/flags.h"

namespace zerotrain {
namespace {

constexpr Bounds kCount{.least = 1, .most = 4096};

// 0 for CPU ranks.
int gpus_to_use(Config& config) {
  const std::string key = flag_key("device");
  const std::string wanted = config.choice(key, "auto", {"auto", "cuda", "cpu"});
  const int gpus = wanted == "cpu" ? 0 : cuda_device_count();
  if (wanted == "cuda" && gpus == 0) {
    config.reject(
        key,
        built_with_cuda()
            ? "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu"
            : "this zerotrain was built without CUDA. Build it with nvcc on PATH, or use --device "
              "cpu");
  }
  config.set(key, gpus > 0 ? "cuda" : "cpu");
  return gpus;
}

void check_gpus_suffice(Config& config, int ranks, int gpus) {
  if (gpus > 0 && ranks > gpus && !config.boolean(flag_key("share-gpus"), false)) {
    throw InputError("{} ranks need as many GPUs, and this host shows {}. Use --nproc {}", ranks,
                     gpus, gpus);
  }
}

}  // namespace

int local_rank_count(Config& config) {
  const int gpus = gpus_to_use(config);
  const auto ranks = static_cast<int>(config.integer(flag_key("nproc"), std::max(gpus, 1), kCount));
  check_gpus_suffice(config, ranks, gpus);
  return ranks;
}

std::unique_ptr<Device> open_device(Config& config, Job& job) {
  const Membership& member = job.membership();
  const int gpus = gpus_to_use(config);
  const CoreShare share = share_of_cores(job);
  const int64_t threads = config.integer(flag_key("threads"), std::ssize(share.cores), kCount);
  if (gpus == 0 && share.exclusive && threads <= std::ssize(share.cores)) bind_to(share.cores);
  at::set_num_threads(static_cast<int>(threads));

  const std::optional<int64_t> stress_seed = config.optional_integer(flag_key("stress-streams"));
  if (gpus == 0) {
    return make_cpu_device(stress_seed ? std::optional(KeyedRandom(*stress_seed).bits(job.rank()))
                                       : std::nullopt);
  }
  for (const char* flag : {"stress-streams", "throttle-copies"}) {
    if (config.is_decided(flag_key(flag)))
      config.reject(flag_key(flag), "it works on CPU ranks only. Add --device cpu");
  }

  check_gpus_suffice(config, std::max(member.local_size, member.local_rank + 1), gpus);
  if (member.local_size > gpus) {
    // NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    ::setenv("NCCL_HOSTID", formatted("zerotrain-rank-{}", job.rank()).c_str(), /*replace=*/1);
    ::setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
    ::setenv("NCCL_IB_DISABLE", "1", /*replace=*/0);
  }
  return make_cuda_device(member.local_rank % gpus, job.cancellation());
}

}  // namespace zerotrain
