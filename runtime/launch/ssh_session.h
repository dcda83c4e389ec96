// The user's end of the connection to one host, whose messages host_link.h describes.
#pragma once

#include <poll.h>

#include <array>

#include "comm/job/failure.h"
#include "runtime/launch/hostfile.h"
#include "zerotrain/observer.h"

namespace zerotrain {

struct SshOptions {
  std::optional<int> port;
  double patience_seconds = 0;  // for a connection that has gone silent
};

class SshSession {
 public:
  struct End {
    std::optional<Failure> failure;
    bool is_of_job = false;  // the other hosts know of it, and end by themselves
  };

  // Starts ssh, or for this host only a shell, and gives it the script. The first host's lines are
  // the job's, and the other hosts' lines get their names.
  SshSession(Host host, bool is_first, const SshOptions& options, std::string script);
  SshSession(const SshSession&) = delete;
  ~SshSession();

  // Sends and receives what it can without waiting. The host's standard error goes to the
  // observer's `note`, and its standard output to `text_generated`. Returns whether there was any
  // standard output.
  bool exchange(Observer& observer);
  // What to poll, to learn that there is something to receive.
  std::array<pollfd, 2> outputs() const;
  // Sends a short message to a host that is ready. Safe from another thread.
  void send(std::string_view message) const;
  // Ends the host's input, which kills its ranks.
  void hang_up();

  const Host& host() const { return host_; }
  // Set once the host is ready: the address at which ssh reached it, or "" for this host.
  const std::optional<std::string>& address() const { return address_; }
  const std::optional<End>& end() const { return end_; }
  bool is_open() const { return process_ != 0; }

 private:
  void take_line(const std::string& line, Log& log);
  void take_report(const Json& report, Log& log);
  Failure failure_without_report(int wait_status) const;

  Host host_;
  bool is_first_;
  bool is_local_;
  std::string ssh_command_;  // for the user to try
  pid_t process_ = 0;
  Descriptor input_;
  Descriptor output_;
  Descriptor errors_;
  std::string unsent_;
  std::string partial_line_;
  // Until the host is ready, lines come from ssh and the login shell, and may explain a failure.
  std::vector<std::string> early_lines_;
  std::optional<std::string> address_;
  std::optional<End> end_;
};

}  // namespace zerotrain
