#include "cli/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>

#include "runtime/launcher.h"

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

void count_stop_signals() {
  install_counter(SIGTERM, 0);
  install_counter(SIGINT, 0);
}

int stop_signal_count() { return stop_signals; }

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

void Console::result_json(const Json& value) {
  result(value.dump(2, ' ', false, Json::error_handler_t::replace));
}

void Console::error(const std::string& message) { line("error: " + message); }

void Console::note(const std::string& message) {
  if (speaks_) line(message);
}

void Console::warning(const std::string& message) { note("warning: " + message); }

void Console::progress(const std::string& task, int64_t bytes, int64_t total_bytes) {
  if (total_bytes < (1 << 20)) return;
  status(formatted("{}: {} of {}", task, human_bytes(bytes), human_bytes(total_bytes)),
         bytes == total_bytes);
}

void Console::training_started(int64_t first_step, int64_t total_steps) {
  training_start_ = last_breakdown_ = Clock::now();
  first_step_ = first_step;
  total_steps_ = total_steps;
  // Until now there was nothing to save. A second Ctrl-C ends the job at once: through the launcher
  // if there is one, and otherwise by the signal's default action.
  count_stop_signals();
  if (!started_by_launcher()) install_counter(SIGINT, static_cast<int>(SA_RESETHAND));
}

void Console::step_done(const Json& metrics) {
  const int64_t step = metrics["step"];
  const double elapsed = std::chrono::duration<double>(Clock::now() - training_start_).count();
  const double left = elapsed / static_cast<double>(step - first_step_ + 1) *
                      static_cast<double>(total_steps_ - step);
  status(
      formatted("step {}/{}  loss {:.4f}  lr {:.2e}  {:.0f} tokens/s  {}  {} left{}", step,
                total_steps_, metrics["loss"].get<double>(), metrics["lr"].get<double>(),
                metrics["tokens_per_s"].get<double>(), human_bytes(metrics["peak_reserved_bytes"]),
                duration_text(left), metrics["skipped"] == true ? "  (skipped)" : ""),
      step == first_step_ || step == total_steps_);
  if (metrics.contains("mfu")) show_breakdown(metrics);
  if (metrics.contains("eval_loss"))
    note(
        formatted("held-out loss after step {}: {:.4f}", step, metrics["eval_loss"].get<double>()));
}

// At most every ten seconds, so that it does not bury the rest.
void Console::show_breakdown(const Json& metrics) {
  if (metrics["step"] != total_steps_ && Clock::now() - last_breakdown_ < 10s) return;
  last_breakdown_ = Clock::now();
  const auto milliseconds = [&](const char* key) { return 1e3 * metrics[key].get<double>(); };
  note(formatted(
      "step {} took {:.1f} ms: compute {:.1f}, exposed communication {:.1f}, optimizer {:.1f}, "
      "data {:.1f}; MFU {:.1f}%",
      metrics["step"].get<int64_t>(), milliseconds("step_time_s"), milliseconds("compute_s"),
      milliseconds("exposed_communication_s"), milliseconds("optimizer_s"), milliseconds("data_s"),
      100 * metrics["mfu"].get<double>()));
}

void Console::text_generated(std::string_view text) {
  if (speaks_ && streams_text_) std::cout << text << std::flush;
}

bool Console::stop_requested() { return stop_signal_count() > 0; }

}  // namespace zerotrain::cli
