#include "checkpoint/saving/full_disk.h"

#include "device/timeline.h"

namespace zerotrain {
namespace {

using namespace std::chrono_literals;

// Disk space that a run frees for the write may take a moment to become available.
constexpr double kSecondsBeforeAStop = 2;

// Runs `write`. Returns the error message if the disk is full, and an empty string if it succeeds.
std::string disk_full_error_of(const std::function<void()>& write) {
  try {
    write();
    return "";
  } catch (const DiskFull& error) {
    return error.what();
  } catch (const std::filesystem::filesystem_error& error) {
    if (error.code().value() != ENOSPC && error.code().value() != EDQUOT) throw;
    return formatted("cannot write {}: {}", error.path1().string(), error.code().message());
  }
}

}  // namespace

void PatientWrite::on_every_rank(const std::function<void()>& write) {
  const double limit = job_.membership().limits.progress;
  std::string own = disk_full_error_of(write);
  bool stops = false;
  for (int tenths = 2;; tenths = std::min(2 * tenths, 50)) {
    const std::string trouble = std::ranges::max(exchange_(own));
    if (trouble.empty()) return;
    if (!std::ranges::max(exchange_(stops ? "stop" : "")).empty())
      throw Interrupted("stopped on request, with no disk space for {}: {}", what_, trouble);
    if (!full_since_) {
      full_since_ = seconds_now();
      notice_(formatted(
          "{}. Make room for {}; the run keeps its state, and tries again for {} (--timeout)",
          trouble, what_, human_seconds(limit)));
    }
    for (int tenth = 0; tenth < tenths; ++tenth) {
      job_.advance();
      std::this_thread::sleep_for(100ms);
    }
    stops = seconds_now() - *full_since_ > kSecondsBeforeAStop && is_asked_to_stop_();
    if (!own.empty()) own = disk_full_error_of(write);
    if (!own.empty() && seconds_now() - *full_since_ > limit)
      throw DiskFull("{}. No disk space was freed for {} within {} (--timeout)", own, what_,
                     human_seconds(limit));
  }
}

void PatientWrite::on_first_rank(const std::function<void()>& write) {
  on_every_rank([&] {
    if (job_.rank() == 0) write();
  });
}

}  // namespace zerotrain
