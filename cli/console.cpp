#include "console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <iostream>
#include <utility>

#include "zerotrain/world.h"

namespace zerotrain::cli {
namespace {

using namespace std::chrono_literals;

std::atomic<int> stop_signals = 0;

extern "C" void count_stop_signal(int /*signal*/) { ++stop_signals; }

void install_counter(int signal, int flags) {
  struct sigaction action{};
  action.sa_handler = count_stop_signal;
  action.sa_flags = SA_RESTART | flags;
  ::sigaction(signal, &action, nullptr);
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
  if (!std::exchange(counting_, true)) {
    install_counter(SIGTERM, 0);
    install_counter(SIGINT, 0);
  }
  return stop_signals;
}

Console::Console(bool speaks) : speaks_(speaks), terminal_(::isatty(STDERR_FILENO) != 0) {}

void Console::end_status_line() {
  if (std::exchange(status_line_open_, false)) std::cerr << '\n';
}

void Console::line(const std::string& text) {
  end_status_line();
  std::cerr << text + '\n';  // in one write, so that ranks' lines do not mix
}

void Console::status(const std::string& text, bool important) {
  if (!speaks_ || (!important && Clock::now() - last_status_ < (terminal_ ? 100ms : 1000ms)))
    return;
  last_status_ = Clock::now();
  if (!terminal_) return line(text);
  // A line that wrapped could not be replaced.
  std::cerr << formatted("\r{}\x1b[K", text.substr(0, terminal_columns() - 1));
  status_line_open_ = true;
}

void Console::result(const std::string& line) {
  end_status_line();
  if (speaks_) std::cout << line << '\n' << std::flush;
}

int Console::conclude(const Outcome& outcome) {
  if (!outcome.error.empty()) line("error: " + outcome.error);
  return outcome.exit_status;
}

void Console::abandoned(const Outcome& outcome) { std::_Exit(Console().conclude(outcome)); }

void Console::note(const std::string& message) {
  if (speaks_) line(message);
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
  // Until now there was nothing to save. A second Ctrl-C ends the job at once: through the launcher
  // if there is one, and otherwise by the signal's default action.
  install_counter(SIGTERM, 0);
  install_counter(SIGINT, is_launched_rank() ? 0 : static_cast<int>(SA_RESETHAND));
}

void Console::step_done(const Metrics& metrics) {
  const auto step = static_cast<int64_t>(metrics.at("step"));
  const double elapsed = std::chrono::duration<double>(Clock::now() - training_start_).count();
  const double left = elapsed / static_cast<double>(step - first_step_ + 1) *
                      static_cast<double>(total_steps_ - step);
  const std::string text =
      formatted("step {}/{}  loss {:.4f}  lr {:.2e}  {:.0f} tokens/s  {}  {} left{}", step,
                total_steps_, metrics.at("loss"), metrics.at("lr"), metrics.at("tokens_per_s"),
                human_bytes(static_cast<int64_t>(metrics.at("peak_reserved_bytes"))),
                duration_text(left), metrics.at("skipped") != 0 ? "  (skipped)" : "");
  const bool due = steps_per_print_ > 0 && step % steps_per_print_ == 0;
  const bool important = due || step == first_step_ || step == total_steps_;
  if (important || terminal_ || steps_per_print_ == 0) status(text, important);
  if (due) end_status_line();
  if (metrics.contains("mfu")) show_breakdown(metrics);
  if (metrics.contains("eval_loss"))
    note(formatted("held-out loss after step {}: {:.4f}", step, metrics.at("eval_loss")));
}

// At most every ten seconds, so that it does not bury the rest.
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
  if (speaks_ && streams_text_) std::cout << text << std::flush;
}

int Console::stop_requests() { return stop_signals; }

}  // namespace zerotrain::cli
