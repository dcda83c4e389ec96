// A host's end of the ssh connection that started it, and what travels on that connection:
//
//   to the host, on standard input        from the host, among the lines of standard error
//   ------------------------------        ------------------------------------------------
//   the HostScript, with a HostRole
//                                         a report that it is ready, with its address
//   a line with the master address
//   heartbeats, which may ask to stop
//                                         a report of how the job ended there
//
// The end of standard input kills the host's ranks, so they cannot outlive the user's command.
#pragma once

#include <atomic>
#include <thread>

#include "runtime/config/run_config.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// Holds a host's HostRole, as JSON.
constexpr const char* kRoleVariable = "ZEROTRAIN_HOST";
// Comes before a report's JSON. The console escapes its first character in all other text.
constexpr std::string_view kReportMark = "\036zerotrain ";
constexpr char kBeatToGoOn = '.';
constexpr char kBeatToStop = '!';

struct HostRole {
  int host = 0;
  int hosts = 1;
  int ranks = 1;
  std::vector<int> listed_gpus;
  int master_port = 0;
  double join_seconds = 0;      // to wait for the other hosts to be ready
  double patience_seconds = 0;  // without a heartbeat, before the job saves and stops

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(HostRole, host, hosts, ranks, listed_gpus, master_port,
                                 join_seconds, patience_seconds)
};

// Stands in for the observer of the host's launcher, and adds the user's requests to stop.
class HostLink final : public Observer {
 public:
  static bool is_present() { return environment(kRoleVariable).has_value(); }

  // Takes over standard input.
  explicit HostLink(Observer& observer);

  // Waits until all hosts are ready. Returns the config as if the user had started this host with
  // --nnodes and --node-rank.
  RunConfig take_role(RunConfig config);
  // `is_of_job` says that all hosts have this outcome, and end by themselves.
  void report_end(const Outcome& outcome, bool is_of_job) const;

  void note(const std::string& message) override { observer_.note(message); }
  void warning(const std::string& message) override { observer_.warning(message); }
  int stop_requests() override { return std::max(observer_.stop_requests(), requests_.load()); }

 private:
  // Waits a moment for input. Returns nothing once the input has ended.
  std::optional<std::string> receive(size_t most) const;
  void listen(const std::stop_token& stop);

  Observer& observer_;
  HostRole role_;
  Descriptor input_;
  std::atomic<int> requests_ = 0;
  std::atomic<bool> was_left_alone_ = false;
  std::jthread listener_;
};

}  // namespace zerotrain
