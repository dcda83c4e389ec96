// How the library speaks: it never prints, and never exits.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace zerotrain {

// This base class drops all that it is told. The caller owns it, and it must outlive what it is
// given to. It is called from the thread that called the library.
class Log {
 public:
  virtual ~Log() = default;

  virtual void note(const std::string& /*message*/) {}
  virtual void warning(const std::string& /*message*/) {}
  // Of a long task, such as "downloading model.safetensors".
  virtual void progress(const std::string& /*task*/, int64_t /*bytes*/, int64_t /*total_bytes*/) {}
};

// The numbers of a line of metrics.jsonl, with `skipped` as 0 or 1.
using Metrics = std::map<std::string, double>;

// How a job ended, for one of its processes.
struct Outcome {
  int exit_status = 0;
  std::string error;  // empty if there is none, or if another process of this host reports it
};

// Follows a run. Only rank 0's needs to show anything.
class Observer : public Log {
 public:
  // Once the weights are loaded. `steps_per_print` is the config's, or 0.
  virtual void training_started(int64_t /*first_step*/, int64_t /*total_steps*/,
                                int64_t /*steps_per_print*/) {}
  virtual void step_done(const Metrics& /*metrics*/) {}
  virtual void text_generated(std::string_view /*text*/) {}

  // How often the user has asked to stop. After once on any rank, training saves a checkpoint and
  // ends. After twice, `launch` kills its ranks.
  virtual int stop_requests() { return 0; }

  // From another thread: the job failed seconds ago, and this rank is still inside a call that
  // cannot be interrupted. A program should show the outcome and exit.
  virtual void abandoned(const Outcome& /*outcome*/) {}
};

}  // namespace zerotrain
