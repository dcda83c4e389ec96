#include "runtime/launch/ssh_session.h"

#include <sys/socket.h>
#include <sys/wait.h>

#include <cmath>
#include <csignal>

#include "core/child_process.h"
#include "runtime/launch/host_filter.h"
#include "runtime/launch/host_link.h"
#include "runtime/launch/host_script.h"

namespace zerotrain {
namespace {

constexpr int kSshFailed = 255;

// BatchMode turns a question for a password or about a host's key into an error.
std::vector<std::string> ssh_arguments(const Host& host, const SshOptions& options) {
  constexpr int kProbes = 5;
  std::vector<std::string> words = {
      "ssh",
      "-T",
      "-oBatchMode=yes",
      "-oConnectTimeout=20",
      formatted("-oServerAliveInterval={:.0f}", std::ceil(options.patience_seconds / kProbes)),
      formatted("-oServerAliveCountMax={}", kProbes)};
  if (options.port) words.push_back(formatted("-p{}", *options.port));
  words.insert(words.end(), {"--", host.destination, "exec /bin/sh"});
  return words;
}

// What has arrived on a socket, which is closed once it has ended.
std::string receive_from(Descriptor& socket) {
  std::string bytes;
  std::array<char, 4096> chunk{};
  // The limit is more than a socket holds, and keeps one host from starving the others.
  while (socket.valid() && bytes.size() < (4 << 20)) {
    const ssize_t count = ::recv(socket.get(), chunk.data(), chunk.size(), MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) break;
    if (count > 0) {
      bytes.append(chunk.data(), count);
    } else {
      socket = Descriptor();
    }
  }
  return bytes;
}

size_t send_to(const Descriptor& socket, std::string_view bytes) {
  return std::max<ssize_t>(
      ::send(socket.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL), 0);
}

// The group has ssh's ProxyCommand. Just after the fork, there is no group yet.
void kill_with_group(pid_t process) {
  ::kill(-process, SIGKILL);
  ::kill(process, SIGKILL);
}

}  // namespace

SshSession::SshSession(Host host, bool is_first, const SshOptions& options, std::string script)
    : host_(std::move(host)),
      is_first_(is_first),
      is_local_(is_this_host(host_.destination)),
      ssh_command_(formatted("ssh {}{}", options.port ? formatted("-p {} ", *options.port) : "",
                             host_.destination)),
      unsent_(std::move(script)) {
  const std::vector<std::string> words =
      is_local_ ? std::vector<std::string>{"/bin/sh"} : ssh_arguments(host_, options);
  const std::array streams = {connect_pair(input_), connect_pair(output_), connect_pair(errors_)};
  process_ = spawn(words.front(), words, {}, streams);
}

SshSession::~SshSession() {
  if (!is_open()) return;
  kill_with_group(process_);
  ::waitpid(process_, nullptr, 0);
}

std::array<pollfd, 2> SshSession::outputs() const {
  return {{{.fd = output_.get(), .events = POLLIN}, {.fd = errors_.get(), .events = POLLIN}}};
}

void SshSession::send(std::string_view message) const { send_to(input_, message); }

void SshSession::hang_up() {
  ::shutdown(input_.get(), SHUT_WR);
  if (is_open() && !address_ && !end_) kill_with_group(process_);  // it has started no rank
}

bool SshSession::exchange(Observer& observer) {
  if (!is_open()) return false;
  if (!unsent_.empty()) unsent_.erase(0, send_to(input_, unsent_));
  // The exit is checked first, so that all that came before it is read below.
  int status = 0;
  if (::waitpid(process_, &status, WNOHANG) != 0) process_ = 0;

  // A login script's greeting must not end up in the command's result.
  const std::string output = receive_from(output_);
  if (!address_) {
    partial_line_ += output;
  } else if (!output.empty()) {
    observer.text_generated(output);
  }
  partial_line_ += receive_from(errors_) + (is_open() ? "" : "\n");
  std::string_view rest = partial_line_;
  for (size_t end = 0; (end = rest.find_first_of("\r\n")) != std::string::npos;
       rest.remove_prefix(end + 1))
    take_line(std::string(rest.substr(0, end)), observer);
  partial_line_ = std::string(rest);

  if (!is_open()) {
    output_ = Descriptor();
    errors_ = Descriptor();
    if (!end_) end_ = End{failure_without_report(status)};
  }
  return !output.empty();
}

void SshSession::take_line(const std::string& line, Log& log) {
  if (const size_t mark = line.find(kReportMark); mark != std::string::npos) {
    take_line(line.substr(0, mark), log);
    const Json report =
        Json::parse(line.substr(mark + kReportMark.size()), nullptr, /*allow_exceptions=*/false);
    if (report.is_object()) take_report(report, log);
  } else if (!line.empty() && !address_) {
    early_lines_.push_back(line);
  } else if (!line.empty()) {
    // A rank prints its own error if its launcher has died. The job's one error follows later.
    const bool is_of_job = is_first_ && !line.starts_with("error: ");
    log.note(is_of_job ? line : formatted("{}: {}", host_.name(), line));
  }
}

void SshSession::take_report(const Json& report, Log& log) {
  if (report.contains("address")) {
    // A local shell has inherited the address of the user's own login.
    address_ = is_local_ ? "" : report.value("address", "");
    for (const std::string& line : early_lines_) log.note(formatted("{}: {}", host_.name(), line));
    return;
  }
  end_ = End{.is_of_job = report.value("of_job", false)};
  const std::string error = report.value("error", "");
  if (const int status = report.value("status", 1); status != 0)
    end_->failure = {status, end_->is_of_job ? error : formatted("on {}: {}", host_.name(), error)};
}

Failure SshSession::failure_without_report(int wait_status) const {
  const std::string name = host_.name();
  if (address_) {
    return {.message =
                formatted("lost the connection to {}. The network is cut, that host is down, "
                          "or zerotrain's launcher was killed there",
                          name)};
  }
  std::string said = early_lines_.empty() ? "no message" : join(early_lines_, " ");
  if (said.ends_with('.')) said.pop_back();
  const int status = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0;
  if (status == kSshFailed) {
    return {.message = formatted("cannot log in to {}: {}. No step ran. Check that `{} true` works "
                                 "and asks nothing, or --exclude that host",
                                 name, said, ssh_command_)};
  }
  if (status == HostScript::kNoFolder) {
    return {2, formatted("{} lacks the current folder, {}. Start from a folder that all hosts have",
                         name, std::filesystem::current_path().string())};
  }
  if (status == HostScript::kNoProgram) {
    return {2, formatted("{} lacks the program {}. Install it at the same path on all hosts", name,
                         std::filesystem::read_symlink("/proc/self/exe").string())};
  }
  if (status == kCannotRun && early_lines_.empty())
    return {2, "--hostfile needs ssh, which is not on the PATH. Install OpenSSH's client"};
  return {.message =
              formatted("zerotrain did not start on {}: {}. Check that the same version runs "
                        "there, with its libraries",
                        name, said)};
}

}  // namespace zerotrain
