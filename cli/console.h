// The terminal: results go to standard output, and everything else to standard error. Nothing else
// prints, and all control characters are escaped here.
#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "zerotrain/observer.h"

namespace zerotrain::cli {

class Console : public Observer {
 public:
  // A console that is not `verbose` shows only errors.
  explicit Console(bool verbose = true);
  ~Console() override { end_status_line(); }

  struct TextSpan {
    std::string text;
    bool marked = false;
  };

  // Both overloads print a line of the command's result, and throw Error if it cannot be written.
  void result(const std::string& line);
  void result(const std::vector<TextSpan>& line);
  // Prints to standard output and ignores a failure, for a command whose real result is in files.
  void aside(const std::string& line);
  // Shows the outcome's error, and returns its exit status.
  int conclude(const Outcome& outcome);
  // The next line of standard input that is not empty.
  std::optional<std::string> read_message();
  // Makes the console show generated text as it arrives.
  void stream_text() { streams_text_ = true; }

  void note(const std::string& message) override;
  void warning(const std::string& message) override;
  void progress(const std::string& task, int64_t bytes, int64_t total_bytes) override;
  void training_started(int64_t first_step, int64_t total_steps, int64_t steps_per_print) override;
  void step_done(const Metrics& metrics) override;
  void text_generated(std::string_view text) override;
  void prompts_answered(int64_t done, int64_t total) override;
  int stop_requests() override;
  void abandoned(const Outcome& outcome) override;

 private:
  using Clock = std::chrono::steady_clock;

  void line(const std::string& text);
  // Shows a status line. On a terminal it replaces the previous one; elsewhere it is a plain line.
  // Unless it is `important`, it is dropped when it follows the previous one too closely.
  void status(const std::string& text, bool important);
  void end_status_line();
  void catch_stop_signals();
  void show_breakdown(const Metrics& metrics);

  bool verbose_;
  bool terminal_;
  bool streams_text_ = false;
  std::string held_back_;
  bool status_line_open_ = false;
  bool catches_stop_signals_ = false;
  Clock::time_point last_status_;
  Clock::time_point last_breakdown_;
  Clock::time_point training_start_;
  std::optional<std::pair<Clock::time_point, int64_t>> first_answered_;  // when, and how many
  int64_t first_step_ = 1;
  int64_t total_steps_ = 0;
  int64_t steps_per_print_ = 0;
};

// The console of a launcher. From the first call of `stop_requests` on, SIGTERM, SIGHUP and Ctrl-C
// are counted instead of ending the process.
class LaunchConsole final : public Console {
 public:
  int stop_requests() override;

 private:
  bool counting_ = false;
};

}  // namespace zerotrain::cli
