#include "runtime/launch/ssh_launcher.h"

#include <deque>

#include "device/timeline.h"
#include "runtime/launch/host_link.h"
#include "runtime/launch/host_script.h"
#include "runtime/launch/rank_choice.h"
#include "runtime/launch/ssh_session.h"

namespace zerotrain {
namespace {

using namespace std::chrono_literals;

constexpr double kSecondsToEnd = 4;
// The user's own connection may be less steady than the network between the hosts.
constexpr double kHeartbeatTimeoutsOfPatience = 10;

class HostSessions {
 public:
  explicit HostSessions(Observer& observer) : observer_(observer) {}

  void open(const Host& host, const SshOptions& options, std::string script) {
    sessions_.emplace_back(host, sessions_.empty(), options, std::move(script));
  }

  std::optional<Failure> run(const Address& master, double join_seconds) {
    wait_until_ready(join_seconds);
    if (!failure_) supervise(master.host.empty() ? address_of_first_host() : master.host);
    for (SshSession& session : sessions_) session.hang_up();
    wait_until_closed();
    return failure_;
  }

 private:
  // Waits a moment for the hosts, and keeps the first failure. Returns whether a result came.
  bool exchange() {
    std::vector<pollfd> outputs;
    for (const SshSession& session : sessions_)
      std::ranges::copy(session.outputs(), std::back_inserter(outputs));
    ::poll(outputs.data(), outputs.size(), /*timeout=*/20);
    bool has_result = false;
    for (SshSession& session : sessions_) {
      has_result |= session.exchange(observer_);
      if (failure_ || !session.end() || !session.end()->failure) continue;
      failure_ = session.end()->failure;
      all_end_by_themselves_ = session.end()->is_of_job;
    }
    return has_result;
  }

  void wait_until_ready(double seconds) {
    const double deadline = seconds_now() + seconds;
    while (!failure_) {
      std::vector<std::string> missing;
      for (const SshSession& session : sessions_) {
        if (!session.address()) missing.push_back(session.host().name());
      }
      if (missing.empty()) return;
      if (observer_.stop_requests() > 0) {
        failure_ = Failure{.message = "stopped on request"};
      } else if (seconds_now() > deadline) {
        failure_ = Failure{.message = formatted(
                               "zerotrain did not start on {} within {} (--join-timeout). No step "
                               "ran. Check that a login there does not hang",
                               join(missing), human_seconds(seconds))};
      }
      exchange();
    }
  }

  // A hostfile's names may be aliases that only ssh knows, so this goes by the connections.
  std::string address_of_first_host() const {
    for (const SshSession& session : sessions_) {
      const Address reached{*session.address(), kDefaultMasterPort};
      if (reached.host.empty() || reached.is_loopback()) continue;
      if (&session == &sessions_.front()) return reached.host;
      // The first host is this machine.
      if (const std::optional<std::string> own = own_address_towards(reached)) return *own;
    }
    return sessions_.front().host().name();
  }

  void supervise(const std::string& master) {
    for (const SshSession& session : sessions_) session.send(master + "\n");
    std::atomic<char> beat = kBeatToGoOn;
    // The heartbeats have a thread, since a slow reader of the output may hold up this one.
    const std::jthread heart([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(100ms)) {
        for (const SshSession& session : sessions_) session.send(std::string(1, beat));
      }
    });
    const auto has_ended = [](const SshSession& session) { return session.end().has_value(); };
    while (!failure_ && !std::ranges::all_of(sessions_, has_ended)) {
      if (observer_.stop_requests() > 0) beat = kBeatToStop;
      if (observer_.stop_requests() > 1)
        failure_ = Failure{.message = "stopped on request, without saving"};
      exchange();
    }
    if (all_end_by_themselves_) wait_until_closed();
  }

  // A dead host never closes its connection, and neither does one where a reward left a daemon.
  void wait_until_closed() {
    double deadline = seconds_now() + kSecondsToEnd;
    while (std::ranges::any_of(sessions_, &SshSession::is_open) && seconds_now() < deadline) {
      if (exchange() && !failure_) deadline = seconds_now() + kSecondsToEnd;
    }
  }

  Observer& observer_;
  std::deque<SshSession> sessions_;
  std::optional<Failure> failure_;
  bool all_end_by_themselves_ = false;
};

}  // namespace

std::optional<Failure> launch_hosts(const RunConfig& config, const Path& program,
                                    const std::vector<std::string>& arguments, Observer& observer) {
  const std::vector<Host> hosts = choose_hosts(config, observer);
  const HostScript script(program, arguments, observer);
  if (environment("CUDA_VISIBLE_DEVICES") && *config.device != DeviceChoice::kCpu)
    observer.warning(
        "ssh does not pass on CUDA_VISIBLE_DEVICES. Choose the hosts' GPUs with --include");
  const TimeLimits limits = time_limits_of(config);
  const Address master = hosts.size() > 1 ? master_of_hosts(config) : master_of(config);
  const SshOptions options{
      .port = config.ssh_port.if_given(),
      .patience_seconds = std::min(kHeartbeatTimeoutsOfPatience * limits.silence, 1e6)};
  HostSessions sessions(observer);
  for (int index = 0; index < std::ssize(hosts); ++index) {
    const Host& host = hosts[index];
    const HostRole role{.host = index,
                        .hosts = static_cast<int>(hosts.size()),
                        .ranks = host.ranks,
                        .listed_gpus = host.listed_gpus,
                        .master_port = master.port,
                        .join_seconds = limits.arrival,
                        .patience_seconds = options.patience_seconds};
    observer.note(formatted("starting {} on {}", counted(host.ranks, "rank"), host.name()));
    sessions.open(host, options, script.text({{kRoleVariable, Json(role).dump()}}));
  }
  return sessions.run(master, limits.arrival);
}

}  // namespace zerotrain
