#include "runtime/launch/host_link.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "device/timeline.h"

namespace zerotrain {
namespace {

void send_report(const Json& report) {
  const std::string line =
      formatted("{}{}\n", kReportMark, report.dump(-1, ' ', false, Json::error_handler_t::replace));
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t written = ::write(STDERR_FILENO, rest.data(), rest.size());
    if (written < 0 && errno != EINTR) return;  // nobody is left to tell
    rest.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

// The address at which ssh reached this host. sshd gives it after the client's address and port.
std::string address_reached_at() {
  const std::vector<std::string> words = split(environment("SSH_CONNECTION").value_or(""), ' ');
  return words.size() > 2 ? words[2] : "";
}

}  // namespace

HostLink::HostLink(Observer& observer)
    : observer_(observer),
      role_(Json::parse(environment(kRoleVariable).value()).get<HostRole>()),
      input_(::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)) {
  // The ranks inherit standard input, and must not take the heartbeats.
  const Descriptor nothing(::open("/dev/null", O_RDONLY | O_CLOEXEC));
  ::dup2(nothing.get(), STDIN_FILENO);
}

std::optional<std::string> HostLink::receive(size_t most) const {
  pollfd waiting{.fd = input_.get(), .events = POLLIN};
  if (::poll(&waiting, 1, /*timeout=*/50) <= 0) return "";
  std::string bytes(most, '\0');
  const ssize_t count = ::read(input_.get(), bytes.data(), bytes.size());
  return count > 0 ? std::optional(bytes.substr(0, count)) : std::nullopt;
}

RunConfig HostLink::take_role(RunConfig config) {
  send_report({{"address", address_reached_at()}});
  const double deadline = seconds_now() + role_.join_seconds + role_.patience_seconds;
  std::string master;
  while (!master.ends_with('\n')) {
    const std::optional<std::string> next = receive(1);
    if (!next || seconds_now() > deadline) throw Interrupted("the job was not started");
    master += *next;
  }
  master.pop_back();
  listener_ = std::jthread([this](const std::stop_token& stop) { listen(stop); });

  config.hostfile.reset();
  config.ssh_port.reset();
  config.nnodes.set(role_.hosts);
  config.node_rank.set(role_.host);
  config.master_addr.set(master);
  config.master_port.set(role_.master_port);
  Log silent_log;
  if (config.nproc.if_given() != role_.ranks)
    config.nproc.impose(role_.ranks, "the number of slots", silent_log);
  // On CPUs, a list of slots says only how many ranks there are.
  RunConfig::Verbatims& filter = config.exclude.given() ? config.exclude : config.include;
  if (role_.listed_gpus.empty() || *config.device == DeviceChoice::kCpu) {
    filter.reset();
  } else {
    filter.set({join(role_.listed_gpus, ",")});
  }
  return config;
}

// A cut network ends no input, so it shows only as silence. The hosts can then still save.
void HostLink::listen(const std::stop_token& stop) {
  for (double last_heard = seconds_now(); !stop.stop_requested();) {
    const std::optional<std::string> beats = receive(256);
    if (!beats) {
      if (!was_left_alone_) requests_ = 2;
      return;
    }
    if (!beats->empty()) last_heard = seconds_now();
    if (seconds_now() - last_heard > role_.patience_seconds) was_left_alone_ = true;
    if (was_left_alone_ || beats->find(kBeatToStop) != std::string::npos) requests_ = 1;
  }
}

void HostLink::report_end(const Outcome& outcome, bool is_of_job) const {
  const std::string cause =
      was_left_alone_ && outcome.exit_status != 0
          ? formatted("the hosts heard nothing from this command for {}, and ",
                      human_seconds(role_.patience_seconds))
          : "";
  send_report(
      {{"status", outcome.exit_status}, {"error", cause + outcome.error}, {"of_job", is_of_job}});
}

}  // namespace zerotrain
