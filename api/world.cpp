#include "api/world_access.h"
#include "runtime/launch/agreement.h"
#include "runtime/launch/host_link.h"
#include "runtime/launch/rank_choice.h"
#include "runtime/launch/ssh_launcher.h"
#include "zerotrain/process.h"

namespace zerotrain {
namespace {

RunConfig launch_config(const Settings& settings) {
  Log silent_log;  // rank 0 reports the same notes later
  RunConfig config(settings, silent_log);
  config.check_flags(command::kLaunch);
  return config;
}

// Gives the defaults for a bad config, whose error is reported once, after the ranks have
// connected.
RunConfig config_unless_bad(const Settings& settings) {
  try {
    return launch_config(settings);
  } catch (const InputError&) {
    return {};
  }
}

std::optional<Membership> membership_for(const Settings& settings) {
  const RunConfig config = config_unless_bad(settings);
  try {
    std::optional<Membership> member = Membership::from_environment(master_of(config));
    if (member) member->limits = time_limits_of(config);
    return member;
  } catch (const InputError&) {
    launch_config(settings);  // a bad config may be why the master address is missing
    throw;
  }
}

Outcome outcome_for(Job& job, const Failure& failure) {
  return {failure.exit_status, job.claim_report() ? failure.message : ""};
}

Outcome run_rank(const Membership& member, const Settings& settings,
                 const std::function<void(World&)>& body, Observer& observer) {
  std::optional<World> world;
  try {
    world.emplace(WorldAccess::make(std::make_unique<Job>(
        member, std::nullopt,
        [&](Job& job, const Failure& failure) { observer.abandoned(outcome_for(job, failure)); })));
  } catch (const PeerError&) {
    return {.exit_status = 1};
  }
  Job& job = WorldAccess::job_of(*world);
  try {
    if (!member.launcher.empty()) check_flags_under(job.membership(), launch_config(settings));
    body(*world);
    return {};
  } catch (const std::exception& error) {
    return outcome_for(job, job.fail(error));
  }
}

Path own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

Outcome outcome_from(const std::optional<Failure>& failure) {
  return failure ? Outcome{failure->exit_status, failure->message} : Outcome();
}

Outcome run_launcher(Launch launch, const std::vector<std::string>& arguments, Observer& observer) {
  launch.program = own_program();
  launch.arguments = arguments;
  return outcome_from(launch_ranks(launch, observer));
}

// Runs on a host that --hostfile has started. The user's command shows the error, once for all
// hosts.
Outcome run_host(const Settings& settings, const std::vector<std::string>& arguments,
                 Observer& observer) {
  HostLink link(observer);
  Outcome outcome;
  try {
    const RunConfig config = link.take_role(launch_config(settings));
    const RankChoice choice = choose_ranks(config, std::nullopt, link);
    if (!*config.dry_run) outcome = run_launcher(choice.launch, arguments, link);
    link.report_end(outcome, /*is_of_job=*/true);
  } catch (const std::exception& error) {
    outcome = outcome_of(error);
    link.report_end(outcome, /*is_of_job=*/false);
  }
  return {.exit_status = outcome.exit_status};
}

}  // namespace

World::World(std::unique_ptr<Job> job) : job_(std::move(job)) {}
World::World(World&& other) noexcept = default;
World::~World() = default;

World World::from_environment(const Settings& settings) {
  check_libtorch();
  return World(std::make_unique<Job>(membership_for(settings).value_or(Membership())));
}

World World::from_store(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                        const Settings& settings) {
  check_libtorch();
  if (rank < 0 || rank >= size)
    throw InputError("a world needs a rank from 0 to below its size, not {} of {}", rank, size);
  Log silent_log;
  const TimeLimits limits = time_limits_of(RunConfig(settings, silent_log));
  Membership member{.rank = rank, .size = size, .limits = limits};
  const Store adopted = Store::adopt(store, member.limits);
  // Each world gets its own keys in the store, so that it does not see an earlier world's failure.
  member.attempt = formatted("world{}", adopted.add(formatted("worlds/{}", rank), 1));
  return World(std::make_unique<Job>(member, adopted));
}

int World::rank() const { return job_->rank(); }
int World::size() const { return job_->size(); }
void World::barrier() { job_->barrier(); }

RunConfig agreed_config(const Settings& settings, Job& job, Log& log) {
  RunConfig config = RunConfig(settings, log).without_launch_flags();
  check_same(config.facts_to_agree_on(), job);
  return config;
}

Outcome outcome_of(const std::exception& error) {
  const Failure failure = Failure::from(error);
  return {failure.exit_status, failure.message};
}

bool is_launched_rank() { return environment(kLauncherVariable).has_value(); }

Outcome launch(const Settings& settings, const std::vector<std::string>& arguments,
               const std::function<void(World&)>& body, Observer& observer) {
  try {
    check_libtorch();
    if (HostLink::is_present() && !is_launched_rank())
      return run_host(settings, arguments, observer);
    const std::optional<Membership> member = membership_for(settings);
    if (member && !stands_for_its_host(*member, config_unless_bad(settings)))
      return run_rank(*member, settings, body, observer);
    const RunConfig config = launch_config(settings);
    if (config.hostfile.given() && !member)
      return outcome_from(launch_hosts(config, own_program(), arguments, observer));
    const RankChoice choice = choose_ranks(config, member, observer);
    if (*config.dry_run) return {};
    if (!choice.needs_launcher)
      return run_rank({.limits = choice.launch.limits}, settings, body, observer);
    return run_launcher(choice.launch, arguments, observer);
  } catch (const std::exception& error) {
    return outcome_of(error);
  }
}

}  // namespace zerotrain
