#include "runtime/output/step_log.h"

#include <fstream>

namespace zerotrain {
namespace {

File open_own_copy(const Path& path) {
  break_hard_links(path);
  return File::open_for_writing(path);
}

}  // namespace

StepLog::StepLog(const Path& path, int64_t last_step) : file_(open_own_copy(path)) {
  std::ifstream lines(path);
  for (std::string text; std::getline(lines, text) && !lines.eof();
       bytes_ += std::ssize(text) + 1) {
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!line.contains("step") || !(line["step"] <= last_step)) break;
  }
  if (bytes_ != file_.size()) file_.resize(bytes_);
}

void StepLog::flush(Log& log) {
  try {
    file_.write_at(bytes_, unwritten_.data(), std::ssize(unwritten_));
    bytes_ += std::ssize(std::exchange(unwritten_, ""));
  } catch (const Error& error) {
    if (!std::exchange(warned_, true))
      log.warning(formatted("{}. Training goes on, and its metrics are written when they can be",
                            error.what()));
  }
}

}  // namespace zerotrain
