#include "runtime/launch/rank_placement.h"

#include <ATen/Parallel.h>

#include <cstdlib>

#include "comm/job/cores.h"
#include "core/random.h"
#include "runtime/config/flags.h"

namespace zerotrain {
namespace {

// Tells the ranks not to fall back to the CPU.
constexpr const char* kCardsChosenVariable = "ZEROTRAIN_CARDS_CHOSEN";
constexpr Bounds kCount{.least = 1, .most = 4096};
constexpr int kRanksOnAnyHost = 64;

std::string wanted_device(Config& config) {
  return config.choice(flag_key("device"), "auto", {"auto", "cuda", "cpu"});
}

// 0 for CPU ranks.
int gpus_to_use(Config& config) {
  const std::string key = flag_key("device");
  const int gpus = wanted_device(config) == "cpu" ? 0 : cuda_device_count();
  if (wanted_device(config) == "cuda" && gpus == 0) {
    config.reject(
        key,
        cuda_version()
            ? "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu"
            : "this zerotrain was built without CUDA. Build it with nvcc on PATH, or use --device "
              "cpu");
  }
  config.set(key, gpus > 0 ? "cuda" : "cpu");
  return gpus;
}

void read_hosts(Config& config, Launch& launch) {
  launch.hosts = static_cast<int>(config.integer(flag_key("nnodes"), 1, kCount));
  launch.master = read_master(config);
  launch.limits = read_time_limits(config);
  launch.max_restarts =
      static_cast<int>(config.integer(flag_key("max-restarts"), 0, {.most = 1e6}));
  if (launch.hosts > 1) {
    if (launch.master.host.empty()) launch.master.host = environment("MASTER_ADDR").value_or("");
    if (launch.master.host.empty() || !config.is_decided(flag_key("node-rank")))
      config.reject(flag_key("nnodes"),
                    "so each host needs its --node-rank, and the --master-addr of host 0");
    if (launch.master.port == 0)
      launch.master.port =
          parse_count(environment("MASTER_PORT").value_or("")).value_or(kDefaultMasterPort);
  } else {
    launch.master.host = "127.0.0.1";
  }
  launch.host =
      static_cast<int>(config.integer(flag_key("node-rank"), 0, {.most = launch.hosts - 1.0}));
}

void show(const Placement& placement, Log& log) {
  const Launch& launch = placement.launch;
  const std::vector<Card>& cards = placement.gpus.cards;
  if (launch.hosts > 1)
    log.note(formatted("host {} of {}, meeting at {} port {}", launch.host, launch.hosts,
                       launch.master.host, launch.master.port));
  if (cards.empty() && !placement.dry_run) return;
  for (int rank = 0; rank < launch.ranks; ++rank) {
    log.note(formatted("{}rank {}: {}", launch.hosts > 1 ? "local " : "", rank,
                       cards.empty() ? "CPU"
                                     : formatted("{}, {}", cards[rank % cards.size()].describe(),
                                                 cards[rank % cards.size()].uuid)));
  }
}

// By UUID, since a launcher may show each rank only its own card, or all of them.
void check_cards_are_distinct(Config& config, const Device& device, Job& job) {
  const std::vector<std::string> cards = job.exchange(device.kind().uuid);
  for (size_t rank = 0; rank < cards.size(); ++rank) {
    const size_t first = std::ranges::find(cards, cards[rank]) - cards.begin();
    if (first == rank || cards[rank].empty()) continue;
    if (!config.boolean(flag_key("share-gpus"), false)) {
      throw InputError(
          "ranks {} and {} would both use {}. Start no more ranks on a host than it has GPUs",
          first, rank, cards[rank]);
    }
    // NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    ::setenv("NCCL_HOSTID", formatted("zerotrain-rank-{}", job.rank()).c_str(), /*replace=*/1);
    ::setenv("NCCL_IB_DISABLE", "1", /*replace=*/0);
  }
}

}  // namespace

Address read_master(Config& config) {
  return {config.optional_text(flag_key("master-addr")).value_or(""),
          static_cast<int>(
              config.optional_integer(flag_key("master-port"), {.most = 65535}).value_or(0))};
}

TimeLimits read_time_limits(const Config& config) {
  const TimeLimits usual;
  return {read_time_flag(config, "join-timeout").value_or(usual.arrival),
          read_time_flag(config, "timeout").value_or(usual.progress),
          std::max(read_time_flag(config, "heartbeat-timeout").value_or(usual.silence), 1.5)};
}

Placement place_ranks(Config& config, Observer& observer) {
  Placement placement{.dry_run = config.boolean(flag_key("dry-run"), false)};
  Launch& launch = placement.launch;
  read_hosts(config, launch);
  const bool on_cpu = wanted_device(config) == "cpu";
  const GpuRequest request(config);
  if (on_cpu && request.narrows())
    config.reject(flag_key("device"), "so no GPU can be chosen. Leave out one of the two");
  const std::optional<int> wanted = config.optional_integer(flag_key("nproc"), kCount);
  const auto tensor_size = static_cast<int>(
      config.optional_integer("tensor_parallel.autotp_size", {.most = kCount.most}).value_or(1));
  if (!on_cpu)
    placement.gpus =
        choose_gpus(request, wanted, launch.hosts == 1 ? std::max(tensor_size, 1) : 1, observer);

  // CUDA has the last word on cards that were not chosen: it may see MIG instances, or none at all.
  std::vector<Card>& cards = placement.gpus.cards;
  const bool by_survey = request.narrows() || (placement.dry_run && !cards.empty());
  const int gpus = by_survey ? static_cast<int>(cards.size()) : gpus_to_use(config);
  if (gpus == 0) placement.gpus = {};
  launch.ranks = wanted.value_or(std::max(gpus, 1));
  if (const int most = std::max({kRanksOnAnyHost, gpus, static_cast<int>(usable_cores().size())});
      launch.ranks > most && (gpus == 0 || config.boolean(flag_key("share-gpus"), false))) {
    config.reject(flag_key("nproc"),
                  formatted("a host takes {} ranks, or one for each of its cores. Use at most {}",
                            kRanksOnAnyHost, most));
  }
  if (gpus > 0 && launch.ranks > gpus && !config.boolean(flag_key("share-gpus"), false)) {
    throw InputError("{0} ranks need as many GPUs, and there {1} {2}. Use --nproc {2}",
                     launch.ranks, gpus == 1 ? "is" : "are", gpus);
  }
  if (request.narrows()) {
    std::vector<std::string> uuids(cards.size());
    std::ranges::transform(cards, uuids.begin(), &Card::uuid);
    launch.variables["CUDA_VISIBLE_DEVICES"] = join(uuids, ",");
    launch.variables[kCardsChosenVariable] = "1";
  }
  placement.needs_launcher =
      gpus > 0 || launch.ranks > 1 || launch.hosts > 1 || launch.max_restarts > 0;
  show(placement, observer);
  return placement;
}

void check_flags_under(const Membership& member, Config& config) {
  if (member.own_launcher) return;
  const auto refuse = [&](const char* flag, std::string_view remedy) {
    config.reject(flag_key(flag),
                  formatted("{} has started the ranks already. {}", member.launcher, remedy));
  };
  const GpuRequest request(config);
  if (request.narrows())
    refuse(request.only_free ? "auto-free-gpus" : "include",
           "Choose the cards there, or with CUDA_VISIBLE_DEVICES");
  if (config.integer(flag_key("max-restarts"), 0) > 0)
    refuse("max-restarts", "Restart there, with --resume auto");
  if (config.boolean(flag_key("dry-run"), false)) refuse("dry-run", "Run this without it");
  if (const auto ranks = config.optional_integer(flag_key("nproc"));
      ranks && *ranks != member.local_size.value_or(*ranks))
    refuse("nproc", formatted("There are {} on this host; leave out --nproc", *member.local_size));
}

std::unique_ptr<Device> open_device(Config& config, Job& job) {
  if (environment(kCardsChosenVariable)) config.set(flag_key("device"), "cuda");
  const int gpus = gpus_to_use(config);
  const CoreShare share = share_of_cores(job);
  const int64_t threads = config.integer(flag_key("threads"), std::ssize(share.cores), kCount);
  if (gpus == 0 && share.exclusive && threads <= std::ssize(share.cores)) bind_to(share.cores);
  at::set_num_threads(static_cast<int>(threads));

  for (const char* flag : {"stress-streams", "throttle-copies"}) {
    if (gpus > 0 && config.is_decided(flag_key(flag)))
      config.reject(flag_key(flag), "it works on CPU ranks only. Add --device cpu");
  }
  const std::optional<int64_t> stress_seed = config.optional_integer(flag_key("stress-streams"));
  std::unique_ptr<Device> device =
      gpus > 0
          ? make_cuda_device(job.local_rank() % gpus, job.cancellation())
          : make_cpu_device(stress_seed ? std::optional(KeyedRandom(*stress_seed).bits(job.rank()))
                                        : std::nullopt);
  check_cards_are_distinct(config, *device, job);
  return device;
}

}  // namespace zerotrain
