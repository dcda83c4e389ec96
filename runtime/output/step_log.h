#pragma once

#include "core/json.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// A JSON Lines file whose lines each have a "step", in order.
class StepLog {
 public:
  // Keeps the lines up to `last_step`, but none from one that a crash has truncated.
  StepLog(const Path& path, int64_t last_step);

  bool is_empty() const { return bytes_ == 0; }
  void add(const Json& line) { unwritten_ += line.dump() + '\n'; }
  // Lines that cannot be written wait for the next call. Only the first failure gives a warning.
  void flush(Log& log);

 private:
  File file_;
  int64_t bytes_ = 0;
  std::string unwritten_;
  bool warned_ = false;
};

}  // namespace zerotrain
