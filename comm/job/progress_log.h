#pragma once

#include "comm/job/job.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// Forwards to another log, and tells the job of a long task's progress, so that the ranks that wait
// for the task do not time out.
class ProgressLog final : public Log {
 public:
  ProgressLog(Log& log, const Job& job) : log_(log), job_(job) {}

  void note(const std::string& message) override { log_.note(message); }
  void warning(const std::string& message) override { log_.warning(message); }
  void progress(const std::string& task, int64_t bytes, int64_t total_bytes) override {
    job_.advance();
    log_.progress(task, bytes, total_bytes);
  }

 private:
  Log& log_;
  const Job& job_;
};

}  // namespace zerotrain
