#include "console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <system_error>
#include <tuple>
#include <utility>

#include "events.h"
#include "zerotrain/world.h"

namespace zerotrain::cli {
namespace {

using namespace std::chrono_literals;

std::atomic<int> interrupts = 0;
std::atomic<int> told_to_end = 0;
std::atomic<bool> announces_stop = false;

// Terminals and wrappers repeat SIGTERM and SIGHUP, so those count once. Only a second Ctrl-C stops
// a run without saving.
extern "C" void count_stop_signal(int signal) {
  signal == SIGINT ? ++interrupts : told_to_end = 1;
  // A step may take minutes, and silence would invite that second Ctrl-C.
  constexpr std::string_view kWords =
      "\nending this step and saving; a second Ctrl-C would lose the unsaved steps\n";
  const int error = errno;
  if (announces_stop.exchange(false))
    std::ignore = ::write(STDERR_FILENO, kWords.data(), kWords.size());
  errno = error;
}

int counted_stop_signals() { return std::max(interrupts.load(), told_to_end.load()); }

void count_stop_signals(int flags_of_interrupt) {
  for (const int signal : {SIGTERM, SIGINT, SIGHUP}) {
    struct sigaction action{};
    ::sigaction(signal, nullptr, &action);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;  // as under nohup
    action.sa_handler = count_stop_signal;
    action.sa_flags = SA_RESTART | (signal == SIGINT ? flags_of_interrupt : 0);
    ::sigaction(signal, &action, nullptr);
  }
}

// Escapes control characters, so that a user's text cannot control the terminal. JSON stays valid:
// it has already escaped the first 32 control characters, and the others are escaped in JSON's
// form.
std::string printable(std::string_view text) {
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool second_of_control = i > 0 && text[i - 1] == '\xC2' && byte >= 0x80 && byte < 0xA0;
    if (second_of_control) shown.pop_back();
    if (second_of_control || byte == 0x7F) {
      shown += formatted("\\u{:04x}", byte);
    } else if (byte < 0x20 && byte != '\n' && byte != '\t') {
      shown += formatted("\\x{:02x}", byte);
    } else {
      shown += text[i];
    }
  }
  return shown;
}

// Sets errno on failure. The error flag is cleared first, since a stream that failed may work
// again.
bool write_to(std::FILE* stream, const std::string& text) {
  std::clearerr(stream);
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() &&
         std::fflush(stream) == 0;
}

// A closed pipe is not an error: its reader has all that it wants.
void write_result(const std::string& text) {
  if (!write_to(stdout, text) && errno != EPIPE)
    throw Error("cannot write to standard output: {}", std::generic_category().message(errno));
}

std::string duration_text(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return formatted("{}s", whole);
  if (whole < 3600) return formatted("{}m{:02}s", whole / 60, whole % 60);
  return formatted("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

size_t terminal_columns() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

int LaunchConsole::stop_requests() {
  if (!std::exchange(counting_, true)) count_stop_signals(0);
  return counted_stop_signals();
}

Console::Console(bool verbose) : verbose_(verbose), terminal_(::isatty(STDERR_FILENO) != 0) {}

void Console::end_status_line() {
  if (std::exchange(status_line_open_, false)) write_to(stderr, "\n");
}

void Console::line(const std::string& text) {
  end_status_line();
  write_to(stderr, printable(text) + '\n');  // in one write, so that ranks' lines do not mix
}

void Console::status(const std::string& text, bool important) {
  if (!verbose_ || (!important && Clock::now() - last_status_ < (terminal_ ? 100ms : 1000ms)))
    return;
  last_status_ = Clock::now();
  if (!terminal_) return line(text);
  // The text is truncated to the terminal's width, since a wrapped line cannot be overwritten.
  write_to(stderr, formatted("\r{}\x1b[K", printable(text).substr(0, terminal_columns() - 1)));
  status_line_open_ = true;
}

void Console::result(const std::string& line) {
  end_status_line();
  if (verbose_) has_listener() ? send_event("result", line) : write_result(printable(line) + '\n');
}

void Console::result(const std::vector<TextSpan>& line) {
  const bool colour = ::isatty(STDOUT_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr;
  std::string shown;
  for (const auto& [text, marked] : line)
    shown += marked && colour ? formatted("\x1b[32m{}\x1b[0m", printable(text)) : printable(text);
  end_status_line();
  if (verbose_) write_result(shown + '\n');
}

void Console::aside(const std::string& line) {
  end_status_line();
  if (verbose_) write_to(stdout, printable(line) + '\n');
}

int Console::conclude(const Outcome& outcome) {
  if (!outcome.error.empty())
    has_listener() ? send_event("error", printable(outcome.error))
                   : line("error: " + outcome.error);
  return outcome.exit_status;
}

void Console::abandoned(const Outcome& outcome) { std::_Exit(Console().conclude(outcome)); }

void Console::note(const std::string& message) {
  if (verbose_) line(message);
}

void Console::warning(const std::string& message) { note("warning: " + message); }

void Console::progress(const std::string& task, int64_t bytes, int64_t total_bytes) {
  if (total_bytes < (1 << 20)) return;
  status(formatted("{}: {} of {}", task, human_bytes(bytes), human_bytes(total_bytes)),
         bytes == total_bytes);
}

void Console::training_started(int64_t first_step, int64_t total_steps, int64_t steps_per_print) {
  training_start_ = last_breakdown_ = Clock::now();
  first_step_ = first_step;
  total_steps_ = total_steps;
  steps_per_print_ = steps_per_print;
  announces_stop = verbose_;
  catch_stop_signals();
  if (verbose_) send_event("started", {first_step, total_steps});
}

void Console::step_done(const Metrics& metrics) {
  if (verbose_) send_event("step", metrics);
  const auto step = static_cast<int64_t>(metrics.at("step"));
  const double elapsed = std::chrono::duration<double>(Clock::now() - training_start_).count();
  const double left = elapsed / static_cast<double>(step - first_step_ + 1) *
                      static_cast<double>(total_steps_ - step);
  const char* shown = metrics.contains("reward") ? "reward" : "loss";
  const std::string lengths =
      metrics.contains("frac_cut_off")
          ? formatted("  length {:.0f} ({:.0f}% cut off)", metrics.at("mean_completion_length"),
                      100 * metrics.at("frac_cut_off"))
          : "";
  const std::string text = formatted(
      "step {}/{}  {} {:.4f}{}  lr {:.2e}  {:.0f} tokens/s  {}  {} left{}", step, total_steps_,
      shown, metrics.at(shown), lengths, metrics.at("lr"), metrics.at("tokens_per_s"),
      human_bytes(static_cast<int64_t>(metrics.at("peak_reserved_bytes"))), duration_text(left),
      metrics.at("skipped") != 0 ? "  (skipped)" : "");
  const bool due = steps_per_print_ > 0 && step % steps_per_print_ == 0;
  const bool important = due || step == first_step_ || step == total_steps_;
  if (!has_listener() && (important || terminal_ || steps_per_print_ == 0)) status(text, important);
  if (due) end_status_line();
  if (metrics.contains("mfu")) show_breakdown(metrics);
  if (metrics.contains("eval_reward"))
    note(formatted("held-out reward after step {}: {:.4f}", step, metrics.at("eval_reward")));
  if (!metrics.contains("eval_loss")) return;
  const std::string rewards =
      metrics.contains("eval_reward_margin")
          ? formatted("; reward margin {:.4f}, reward accuracy {:.1f}%",
                      metrics.at("eval_reward_margin"), 100 * metrics.at("eval_reward_accuracy"))
          : "";
  note(formatted("held-out loss after step {}: {:.4f}{}", step, metrics.at("eval_loss"), rewards));
}

// Prints at most every ten seconds, so that the breakdown does not bury the other output.
void Console::show_breakdown(const Metrics& metrics) {
  const auto step = static_cast<int64_t>(metrics.at("step"));
  if (step != total_steps_ && Clock::now() - last_breakdown_ < 10s) return;
  last_breakdown_ = Clock::now();
  const auto milliseconds = [&](const char* key) { return 1e3 * metrics.at(key); };
  note(formatted(
      "step {} took {:.1f} ms: compute {:.1f}, exposed communication {:.1f}, optimizer {:.1f}, "
      "data {:.1f}; MFU {:.1f}%",
      step, milliseconds("step_time_s"), milliseconds("compute_s"),
      milliseconds("exposed_communication_s"), milliseconds("optimizer_s"), milliseconds("data_s"),
      100 * metrics.at("mfu")));
}

void Console::text_generated(std::string_view text) {
  if (!verbose_ || !streams_text_) return;
  if (::isatty(STDOUT_FILENO) == 0) return write_result(std::string(text));
  // A two-byte control character may be divided between two calls.
  std::string whole = std::exchange(held_back_, "").append(text);
  if (whole.ends_with('\xC2')) {
    held_back_ = whole.back();
    whole.pop_back();
  }
  write_result(printable(whole));
}

void Console::prompts_answered(int64_t done, int64_t total) {
  constexpr int64_t kBarWidth = 20;
  if (verbose_) send_event("answered", {done, total});
  if (has_listener()) return;
  if (!first_answered_) first_answered_.emplace(Clock::now(), done);
  const auto [start, before] = *first_answered_;
  const double each = std::chrono::duration<double>(Clock::now() - start).count() /
                      static_cast<double>(std::max<int64_t>(done - before, 1));
  // The first answers come only after a whole batch's work.
  const bool knows_pace = done - before >= std::clamp<int64_t>((total - before) / 4, 1, 512);
  status(formatted("[{:<{}}] {}/{} prompts{}", std::string(done * kBarWidth / total, '#'),
                   kBarWidth, done, total,
                   knows_pace ? formatted("  {} left",
                                          duration_text(each * static_cast<double>(total - done)))
                              : ""),
         done == before || done == total);
}

std::optional<std::string> Console::read_message() {
  const bool is_typed = terminal_ && ::isatty(STDIN_FILENO) != 0;
  end_status_line();
  for (std::string text; (!is_typed || write_to(stderr, "> ")) && std::getline(std::cin, text);) {
    if (text.ends_with('\r')) text.pop_back();
    if (!text.empty()) return text;
  }
  if (is_typed) write_to(stderr, "\n");
  return std::nullopt;
}

// Until a run has something to save, a signal simply ends it. A second Ctrl-C ends the job at once:
// through the launcher if there is one, and otherwise by the signal's default action.
void Console::catch_stop_signals() {
  if (!std::exchange(catches_stop_signals_, true))
    count_stop_signals(is_launched_rank() ? 0 : static_cast<int>(SA_RESETHAND));
}

int Console::stop_requests() {
  catch_stop_signals();
  return counted_stop_signals();
}

}  // namespace zerotrain::cli
