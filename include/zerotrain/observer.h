// The callbacks through which the library reports. The library itself never prints or exits.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace zerotrain {

// Receives notes, warnings and progress; this base class discards them. The caller owns a Log,
// which must outlive whatever it is passed to. It is called from the thread that called the
// library.
class Log {
 public:
  virtual ~Log() = default;

  virtual void note(const std::string& /*message*/) {}
  virtual void warning(const std::string& /*message*/) {}
  // Reports the progress of a long task, such as "downloading model.safetensors".
  virtual void progress(const std::string& /*task*/, int64_t /*bytes*/, int64_t /*total_bytes*/) {}
};

// The numbers of a line of metrics.jsonl, with `skipped` as 0 or 1.
using Metrics = std::map<std::string, double>;

// How a job ended, for one of its processes.
struct Outcome {
  int exit_status = 0;
  std::string error;  // empty if there is none, or if another process of this host reports it
};

// Receives a run's events. Only rank 0's observer needs to show anything.
class Observer : public Log {
 public:
  // Called once the weights are loaded. `steps_per_print` is the config's value, or 0.
  virtual void training_started(int64_t /*first_step*/, int64_t /*total_steps*/,
                                int64_t /*steps_per_print*/) {}
  virtual void step_done(const Metrics& /*metrics*/) {}
  virtual void text_generated(std::string_view /*text*/) {}
  // Called before the first of a file's prompts is answered, and after each.
  virtual void prompts_answered(int64_t /*done*/, int64_t /*total*/) {}

  // Returns how many times the user has asked to stop. After one request on any rank, training
  // saves a checkpoint and ends. After two, `launch` kills its ranks.
  virtual int stop_requests() { return 0; }

  // Called from another thread when the job failed seconds ago, and this rank is still inside a
  // call that cannot be interrupted. A program should show the outcome and exit.
  virtual void abandoned(const Outcome& /*outcome*/) {}
};

}  // namespace zerotrain
