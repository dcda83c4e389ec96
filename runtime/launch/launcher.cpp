#include "runtime/launch/launcher.h"

#include <unistd.h>

#include <cmath>
#include <csignal>
#include <numeric>

#include "comm/job/admission.h"
#include "device/timeline.h"

namespace zerotrain {
namespace {

using namespace std::chrono_literals;

constexpr const char* kRestartedVariable = "ZEROTRAIN_RESTARTED";
constexpr const char* kOwnsOutput = "owns-output";
// After a failure, ranks get this many seconds to clean up and exit by themselves.
constexpr double kGracePeriod = 3;

void check_not_stopped(Observer& observer) {
  if (observer.stop_requests() > 0) throw Interrupted("stopped on request");
}

class Attempt {
 public:
  Attempt(const Launch& launch, const Store& store, int number, Observer& observer)
      : launch_(launch),
        store_(store.scoped(std::to_string(number))),
        number_(number),
        observer_(observer) {}

  std::optional<Failure> run(const Variables& variables) {
    std::optional<Failure> failure;
    try {
      meet_hosts();
      failure = supervise(variables);
    } catch (const Error& error) {
      failure = Failure::from(error);
      failure->lasting = true;
      if (dynamic_cast<const PeerError*>(&error) != nullptr) return failure;
      failure = Failure::post(store_, *failure);
    }
    part_from_hosts(failure.has_value());
    return failure;
  }

  bool owns_output() const { return store_.find(kOwnsOutput).has_value(); }

 private:
  // Waits for all hosts, and counts their ranks. Hosts need not have equally many.
  void meet_hosts() {
    store_.set(formatted("host/{}", launch_.host), std::to_string(launch_.ranks));
    std::vector<int> missing(launch_.hosts);
    std::iota(missing.begin(), missing.end(), 0);
    const auto has_arrived = [&](int host) {
      const std::optional<std::string> text = store_.find(formatted("host/{}", host));
      if (!text) return false;
      const int ranks = parse_count(*text).value_or(0);
      all_ranks_ += ranks;
      if (host < launch_.host) first_rank_ += ranks;
      return true;
    };
    const auto all_there = [&] {
      check_not_stopped(observer_);
      std::erase_if(missing, has_arrived);
      return missing.empty() || Failure::posted(store_);
    };
    if (poll_until(all_there, launch_.limits.arrival)) return;
    throw Error(
        "the ranks of --node-rank {} did not arrive at {} port {} within {} (--join-timeout). No "
        "step ran. Start the command on all {} hosts",
        listed_ranges(missing), launch_.master.host, store_.address().port,
        human_seconds(launch_.limits.arrival), launch_.hosts);
  }

  Variables variables_of(int local_rank, Variables variables) const {
    variables.insert({{"RANK", std::to_string(first_rank_ + local_rank)},
                      {"LOCAL_RANK", std::to_string(local_rank)},
                      {"WORLD_SIZE", std::to_string(all_ranks_)},
                      {"LOCAL_WORLD_SIZE", std::to_string(launch_.ranks)},
                      {"MASTER_ADDR", launch_.master.host},
                      {"MASTER_PORT", std::to_string(store_.address().port)},
                      {"TORCHELASTIC_USE_AGENT_STORE", "True"},
                      {"TORCHELASTIC_RESTART_COUNT", std::to_string(number_)},
                      {kLauncherVariable, std::to_string(::getpid())}});
    return variables;
  }

  // Posts a rank's exit as the job's failure. If the rank posted its own error, that one stands.
  void report_end(int rank, const std::string& how, const std::string& cause) const {
    if (observer_.stop_requests() > 0) {
      Failure::post(store_, {.message = "stopped on request", .lasting = true});
      return;
    }
    const std::string phase =
        Beat::find(store_, rank).value_or(Beat{.phase = "during start-up"}).phase;
    Failure::post(store_, {.message = formatted("rank {} on {} {} {}{}{}", rank, host_name(), how,
                                                phase, cause.empty() ? "" : ". ", cause)});
  }

  std::optional<Failure> supervise(const Variables& variables) const {
    std::optional<Failure> failure = Failure::posted(store_);
    if (failure) return failure;
    RankProcesses ranks;
    for (int local = 0; local < launch_.ranks; ++local)
      ranks.start(first_rank_ + local, launch_.program, launch_.arguments,
                  variables_of(local, variables));

    double deadline = INFINITY;
    bool stopping = false;
    while (ranks.any_running() && seconds_now() < deadline) {
      std::this_thread::sleep_for(10ms);
      if (observer_.stop_requests() > 1) throw Interrupted("stopped on request, without saving");
      if (observer_.stop_requests() == 1 && !std::exchange(stopping, true)) ranks.signal(SIGTERM);
      ranks.reap([&](int rank, const std::string& how, const std::string& cause) {
        if (!failure) report_end(rank, how, cause);
      });
      if (failure) continue;
      failure = Failure::posted(store_);
      if (failure) deadline = seconds_now() + kGracePeriod;
    }
    return failure;
  }

  // Host 0 waits for the other hosts, since the store ends with it and they may still need to read.
  void part_from_hosts(bool failed) const {
    try {
      store_.add("hosts-done", 1);
      if (launch_.host == 0)
        poll_until([&] { return store_.add("hosts-done", 0) >= launch_.hosts; }, failed ? 1 : 60);
    } catch (const PeerError&) {  // NOLINT(bugprone-empty-catch): host 0 has left already
    }
  }

  const Launch& launch_;
  Store store_;
  int number_;
  Observer& observer_;
  int first_rank_ = 0;
  int all_ranks_ = 0;
};

}  // namespace

std::optional<Failure> launch_ranks(const Launch& launch, Observer& observer) {
  const auto poll = [&] { check_not_stopped(observer); };
  const Store server = launch.host == 0 ? Store::serve(launch.master, launch.limits)
                                        : Store::connect(launch.master, launch.limits, poll);
  const std::string identity = register_member(
      server, {"host", launch.host, launch.hosts, launch.job_name}, launch.limits, poll);
  const Store store = server.scoped(identity);
  Variables variables = launch.variables;
  variables[kIdentityVariable] = identity;
  for (int number = 0;; ++number) {
    Attempt attempt(launch, store, number, observer);
    std::optional<Failure> failure = attempt.run(variables);
    if (!failure || failure->lasting || number == launch.max_restarts ||
        observer.stop_requests() > 0)
      return failure;
    observer.warning(
        formatted("{}. Restart {} of {}", failure->message, number + 1, launch.max_restarts));
    if (attempt.owns_output()) variables[kRestartedVariable] = "1";
  }
}

void mark_output_as_own(Job& job) {
  if (job.membership().own_launcher) job.launcher_store().set(kOwnsOutput, "1");
}

bool restarts_in_own_output() { return environment(kRestartedVariable).has_value(); }

}  // namespace zerotrain
