#include "runtime/launch/rank_choice.h"

#include <ATen/Parallel.h>

#include <cstdlib>
#include <numeric>

#include "comm/job/cores.h"
#include "core/random.h"

namespace zerotrain {
namespace {

// Tells the ranks not to fall back to the CPU.
constexpr const char* kGpusChosenVariable = "ZEROTRAIN_GPUS_CHOSEN";
constexpr int kRanksOnAnyHost = 64;

// The number of GPUs to use, which is 0 for CPU ranks.
int gpus_to_use(const RunConfig::Choice<DeviceChoice>& device) {
  const int gpus = *device == DeviceChoice::kCpu ? 0 : cuda_device_count();
  if (*device == DeviceChoice::kCuda && gpus == 0) {
    device.reject(
        cuda_version()
            ? "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu"
            : "this zerotrain was built without CUDA. Build it with nvcc on PATH, or use --device "
              "cpu");
  }
  return gpus;
}

Launch hosts_of(const RunConfig& config) {
  Launch launch{.hosts = static_cast<int>(*config.nnodes),
                .master = master_of(config),
                .limits = time_limits_of(config),
                .max_restarts = static_cast<int>(*config.max_restarts)};
  if (launch.hosts > 1) {
    launch.master = master_of_hosts(config);
    if (launch.master.host.empty() || !config.node_rank.given())
      config.nnodes.reject("so each host needs its --node-rank, and the --master-addr of host 0");
  } else {
    launch.master.host = "127.0.0.1";
  }
  if (config.node_rank.value_or(0) >= launch.hosts)
    config.node_rank.reject(
        formatted("it must be at most {}, as --nnodes is {}", launch.hosts - 1, launch.hosts));
  launch.host = static_cast<int>(config.node_rank.value_or(0));
  return launch;
}

// Another launcher has started one process on each host, and so has numbered the hosts.
Launch hosts_under(const Membership& member, const RunConfig& config) {
  if (config.nnodes.value_or(member.size) != member.size)
    config.nnodes.reject(
        formatted("{} has started {} hosts. Leave it out", member.launcher, member.size));
  RunConfig placed = config;
  placed.nnodes.set(member.size);
  placed.node_rank.decide(member.rank);
  placed.master_addr.set(member.master.host);
  placed.master_port.set(member.master.port);
  Launch launch = hosts_of(placed);
  launch.job_name = member.job_name;
  return launch;
}

void show_ranks(const RankChoice& choice, bool dry_run, Log& log) {
  const Launch& launch = choice.launch;
  const std::vector<Gpu>& gpus = choice.gpus.gpus;
  if (launch.hosts > 1)
    log.note(formatted("host {} of {}, meeting at {} port {}", launch.host, launch.hosts,
                       launch.master.host, launch.master.port));
  if (gpus.empty() && !dry_run) return;
  for (int rank = 0; rank < launch.ranks; ++rank) {
    log.note(formatted("{}rank {}: {}", launch.hosts > 1 ? "local " : "", rank,
                       gpus.empty() ? "CPU"
                                    : formatted("{}, {}", gpus[rank % gpus.size()].describe(),
                                                gpus[rank % gpus.size()].uuid)));
  }
}

// Compares GPUs by UUID, since a launcher may show each rank only its own GPU, or all of them.
void check_gpus_are_distinct(const RunConfig& config, const Device& device, Job& job) {
  const std::vector<std::string> gpus = job.exchange(device.kind().uuid);
  for (size_t rank = 0; rank < gpus.size(); ++rank) {
    const size_t first = std::ranges::find(gpus, gpus[rank]) - gpus.begin();
    if (first == rank || gpus[rank].empty()) continue;
    if (!*config.share_gpus) {
      throw InputError(
          "ranks {} and {} would both use {}. Start no more ranks on a host than it has GPUs",
          first, rank, gpus[rank]);
    }
    // NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    ::setenv("NCCL_HOSTID", formatted("zerotrain-rank-{}", job.rank()).c_str(), /*replace=*/1);
    ::setenv("NCCL_IB_DISABLE", "1", /*replace=*/0);
  }
}

}  // namespace

Address master_of(const RunConfig& config) {
  return {config.master_addr.value_or(""), static_cast<int>(config.master_port.value_or(0))};
}

Address master_of_hosts(const RunConfig& config) {
  Address master = master_of(config);
  if (master.host.empty()) master.host = environment("MASTER_ADDR").value_or("");
  if (master.port == 0)
    master.port = parse_count(environment("MASTER_PORT").value_or("")).value_or(kDefaultMasterPort);
  return master;
}

TimeLimits time_limits_of(const RunConfig& config) {
  return {*config.join_timeout, *config.timeout, std::max(*config.heartbeat_timeout, 1.5)};
}

bool stands_for_its_host(const Membership& member, const RunConfig& config) {
  const bool asks_for_ranks = config.nproc.given() || config.nnodes.given();
  return member.local_size == 1 && !member.launcher_serves_store &&
         (member.is_slurm_task || asks_for_ranks);
}

RankChoice choose_ranks(const RunConfig& config, const std::optional<Membership>& member,
                        Observer& observer) {
  if (member)
    config.hostfile.refuse(
        formatted("{} has started the hosts already. Leave it out", member->launcher));
  config.ssh_port.refuse("it needs --hostfile");
  RankChoice choice{.launch = member && member->size > 1 ? hosts_under(*member, config)
                                                         : hosts_of(config)};
  Launch& launch = choice.launch;
  const bool on_cpu = *config.device == DeviceChoice::kCpu;
  const GpuRequest request(config);
  if (on_cpu && request.narrows())
    config.device.reject(
        "so no GPU can be chosen. Leave out --device, or the flag that chooses GPUs");
  const std::optional<int> wanted = config.nproc.if_given();
  const Grid grid = config.grid();
  const auto unit = static_cast<int>(
      std::min<int64_t>(int64_t{grid.tensor} * std::lcm(grid.sequence, grid.experts), kMostRanks));
  if (!on_cpu) choice.gpus = choose_gpus(request, wanted, launch.hosts == 1 ? unit : 1, observer);

  // Unless specific GPUs were chosen, CUDA's count decides: it may see MIG instances, or no GPU at
  // all.
  std::vector<Gpu>& chosen = choice.gpus.gpus;
  const bool by_survey = request.narrows() || (*config.dry_run && !chosen.empty());
  const int gpus = by_survey ? static_cast<int>(chosen.size()) : gpus_to_use(config.device);
  if (gpus == 0) choice.gpus = {};
  launch.ranks = wanted.value_or(std::max(gpus, 1));
  if (const int most = std::max({kRanksOnAnyHost, gpus, static_cast<int>(usable_cores().size())});
      launch.ranks > most && (gpus == 0 || *config.share_gpus)) {
    config.nproc.reject(
        formatted("a host takes {} ranks, or one for each of its cores. Use at most {}",
                  kRanksOnAnyHost, most));
  }
  if (gpus > 0 && launch.ranks > gpus && !*config.share_gpus) {
    throw InputError("{0} ranks need as many GPUs, and there {1} {2}. Use --nproc {2}",
                     launch.ranks, gpus == 1 ? "is" : "are", gpus);
  }
  if (request.narrows()) {
    std::vector<std::string> uuids(chosen.size());
    std::ranges::transform(chosen, uuids.begin(), &Gpu::uuid);
    launch.variables["CUDA_VISIBLE_DEVICES"] = join(uuids, ",");
    launch.variables[kGpusChosenVariable] = "1";
  }
  choice.needs_launcher =
      gpus > 0 || launch.ranks > 1 || launch.hosts > 1 || launch.max_restarts > 0;
  show_ranks(choice, *config.dry_run, observer);
  return choice;
}

void check_flags_under(const Membership& member, const RunConfig& config) {
  if (member.own_launcher) return;
  const auto refuse = [&](const AnySetting& setting, std::string_view remedy) {
    setting.reject(formatted("{} has started the ranks already. {}", member.launcher, remedy));
  };
  if (config.hostfile.given()) refuse(config.hostfile, "Name the hosts there, or use no launcher");
  if (config.ssh_port.given()) refuse(config.ssh_port, "Leave it out");
  constexpr std::string_view kChooseThere = "Choose the GPUs there, or with CUDA_VISIBLE_DEVICES";
  const GpuRequest request(config);
  if (request.wait_seconds > 0) refuse(config.wait_for_gpus, kChooseThere);
  if (request.only_free)
    refuse(config.auto_free_gpus.or_from_environment("AUTO_FREE_GPUS"), kChooseThere);
  if (request.narrows()) refuse(request.excludes ? config.exclude : config.include, kChooseThere);
  if (*config.max_restarts > 0) refuse(config.max_restarts, "Restart there, with --resume auto");
  if (*config.dry_run) refuse(config.dry_run, "Run --dry-run without that launcher");
  if (const auto ranks = config.nproc.if_given();
      ranks && *ranks != member.local_size.value_or(*ranks))
    refuse(config.nproc,
           formatted("There are {} on this host; leave out --nproc", *member.local_size));
}

RankResources take_rank_resources(const RunConfig& config, Job& job) {
  const int gpus = gpus_to_use(
      environment(kGpusChosenVariable) ? config.device.with(DeviceChoice::kCuda) : config.device);
  RankResources own{.host_cores = usable_cores()};
  const CoreShare share = share_of_cores(job);
  own.threads = config.threads.value_or(std::ssize(share.cores));
  if (gpus == 0 && share.exclusive && own.threads <= std::ssize(share.cores)) bind_to(share.cores);
  at::set_num_threads(static_cast<int>(own.threads));

  if (gpus > 0) {
    refuse_all("it works on CPU ranks only. Add --device cpu", config.stress_streams,
               config.throttle_copies);
    own.device = make_cuda_device(job.local_rank() % gpus, job.cancellation());
  } else if (config.stress_streams.given()) {
    own.device = make_cpu_device(KeyedRandom(*config.stress_streams).bits(job.rank()));
  } else {
    own.device = make_cpu_device();
  }
  check_gpus_are_distinct(config, *own.device, job);
  return own;
}

}  // namespace zerotrain
