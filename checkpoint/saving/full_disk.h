// A disk that fills must not cost a run its state.
#pragma once

#include "comm/job/job.h"

namespace zerotrain {

// Runs the parts of a write that all ranks share. A part that finds the disk full is retried until
// the job's time limit, so it must be safe to repeat.
class PatientWrite {
 public:
  using Exchange = std::function<std::vector<std::string>(const std::string&)>;
  using Notice = std::function<void(const std::string& message)>;

  // `what` is for messages, as in "the model (1.2 GiB)". Every rank gets one notice of a full disk.
  PatientWrite(
      const Job& job, Exchange exchange, std::string what, Notice notice,
      std::function<bool()> is_asked_to_stop = [] { return false; })
      : job_(job),
        exchange_(std::move(exchange)),
        what_(std::move(what)),
        notice_(std::move(notice)),
        is_asked_to_stop_(std::move(is_asked_to_stop)) {}

  // Both calls are collective. They return once all ranks are done, and throw DiskFull when the
  // time is up. If any rank is asked to stop and the disk stays full, all ranks throw Interrupted.
  void on_every_rank(const std::function<void()>& write);
  void on_first_rank(const std::function<void()>& write);

 private:
  const Job& job_;
  Exchange exchange_;
  std::string what_;
  Notice notice_;
  std::function<bool()> is_asked_to_stop_;
  std::optional<double> full_since_;
};

}  // namespace zerotrain
