#include "objectives/rewards/python_rewards.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstring>

#include "device/timeline.h"
#include "reward_server.h"

namespace zerotrain {
namespace {

constexpr int kPollMilliseconds = 100;
// The time that a process gets to print where it is, or to exit by itself.
constexpr double kLastWordsSeconds = 1;
constexpr size_t kMostPrintedAtOnce = size_t{1} << 16;

Descriptor connect_to_module() {
  const std::string path = environment(kRewardSocketVariable).value();
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (::connect(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0)
    throw Error("cannot be reached at {}: {}", path, system_error_text());
  return socket;
}

// Appends what has arrived. Returns false at the end of the stream.
bool receive(int socket, std::string& text) {
  std::array<char, kMostPrintedAtOnce> bytes;
  const ssize_t count = ::recv(socket, bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (count > 0) text.append(bytes.data(), count);
  return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
}

// The record's columns stay JSON text, so that Python alone decides what their numbers mean.
Json request_for(const std::string& function, const RewardBatch& batch,
                 const std::set<std::string>& columns) {
  Json prompts = Json::array();
  for (const AnsweredPrompt& prompt : batch.prompts) {
    Json answers = Json::array();
    for (const AnsweredPrompt::Answer& answer : prompt.answers)
      answers.push_back({answer.text, answer.ids});
    prompts.push_back(
        {{"prompt", prompt.prompt}, {"columns", prompt.columns}, {"answers", answers}});
  }
  return {{"function", function},
          {"prompts", prompts},
          {"columns", columns},
          {"state", {{"global_step", batch.steps_done}, {"max_steps", batch.total_steps}}}};
}

// JSON has no NaN, so numbers come as text.
double number_in(const Json& text) { return std::strtod(text.get<std::string>().c_str(), nullptr); }

}  // namespace

PythonRewards::PythonRewards(const std::optional<Path>& file, double timeout, Job& job, Log& log)
    : timeout_(timeout), job_(job), log_(log) {
  if (!file) {
    connection_ = connect_to_module();
    return;
  }
  if (!is_regular_file(*file)) throw Error("is in {}, which is not a file", file->string());
  try {
    process_.emplace(std::vector<std::string>{environment(kPythonVariable).value_or("python3"),
                                              "-u", "-c", kRewardServer, *file},
                     /*captures_output=*/true);
  } catch (const Error& error) {
    throw Error("needs Python: {}. Install it, or put it on the PATH", error.what());
  }
}

// The process may first run its exit handlers. Whatever it has started ends with it.
PythonRewards::~PythonRewards() {
  if (!process_) return;
  ::shutdown(socket(), SHUT_WR);
  how_it_ended();
  ::kill(-process_->id, SIGKILL);
  ::waitpid(process_->id, nullptr, 0);
}

void PythonRewards::read_output() {
  if (process_ && process_->output.valid() && !receive(process_->output.get(), printed_))
    process_->output = Descriptor();
}

void PythonRewards::show_output() {
  const size_t end = printed_.size() >= kMostPrintedAtOnce ? printed_.size() : printed_.rfind('\n');
  if (end == std::string::npos) return;
  log_.note(as_valid_utf8(printed_.substr(0, end)));
  printed_.erase(0, end + 1);
}

// Waits a moment for the process to end. It stays a zombie, so that its id is not reused.
std::string PythonRewards::how_it_ended() {
  siginfo_t end{};
  for (const double deadline = seconds_now() + kLastWordsSeconds;
       process_ && end.si_pid == 0 && seconds_now() < deadline; ::poll(nullptr, 0, 5)) {
    ::waitid(P_PID, process_->id, &end, WEXITED | WNOHANG | WNOWAIT);
    read_output();
  }
  if (end.si_pid == 0) return "closed its connection";
  return end.si_code == CLD_EXITED
             ? formatted("exited with status {}", end.si_status)
             : formatted("was killed by signal {} ({})", end.si_status, ::strsignal(end.si_status));
}

void PythonRewards::fail(const std::string& what) {
  std::string printed = as_valid_utf8(std::exchange(printed_, ""));
  printed.erase(printed.find_last_not_of('\n') + 1);
  throw Error("{}{}{}", what, printed.empty() ? "" : "\n", printed);
}

Json PythonRewards::ask(const Json& request) {
  const std::string line = request.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
  std::string_view unsent = line;
  std::string reply;
  for (const double deadline = seconds_now() + timeout_; !reply.ends_with('\n'); show_output()) {
    job_.advance();
    std::array<pollfd, 2> waits = {
        {{socket(), static_cast<int16_t>(unsent.empty() ? POLLIN : POLLOUT)},
         {process_ ? process_->output.get() : -1, POLLIN}}};
    ::poll(waits.data(), waits.size(), kPollMilliseconds);
    unsent.remove_prefix(std::max<ssize_t>(
        ::send(socket(), unsent.data(), unsent.size(), MSG_NOSIGNAL | MSG_DONTWAIT), 0));
    const bool is_open = receive(socket(), reply);
    read_output();
    if (!is_open) fail("died: its process " + how_it_ended());
    if (seconds_now() < deadline || reply.ends_with('\n')) continue;
    if (process_) ::kill(process_->id, SIGUSR1);  // which prints its traceback, and ends it
    how_it_ended();
    fail(formatted("gave no result within {}. If it needs longer, raise --reward-timeout",
                   human_seconds(timeout_)));
  }
  Json result = Json::parse(reply);
  if (result.contains("error")) throw Error("{}", result["error"].get<std::string>());
  return result;
}

RewardScores PythonRewards::score(const std::string& function, const RewardBatch& batch,
                                  const std::set<std::string>& columns) {
  const Json reply = ask(request_for(function, batch, columns));
  RewardScores scores{.columns = reply.at("columns")};
  for (const Json& reward : reply.at("rewards"))
    scores.rewards.push_back(reward.is_null() ? std::nullopt : std::optional(number_in(reward)));
  for (const auto& [name, value] : reply.at("metrics").items())
    scores.metrics[name] = number_in(value);
  return scores;
}

}  // namespace zerotrain
