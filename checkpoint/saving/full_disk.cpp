#include "checkpoint/saving/full_disk.h"

#include "device/timeline.h"

namespace zerotrain {
namespace {

using namespace std::chrono_literals;

// The room that a run gives up for the write may take a moment to show.
constexpr double kSecondsBeforeAStop = 2;

// Empty if it succeeds.
std::string lack_of_room_in(const std::function<void()>& write) {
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
  std::string own = lack_of_room_in(write);
  bool stops = false;
  for (int tenths = 2;; tenths = std::min(2 * tenths, 50)) {
    const std::string trouble = std::ranges::max(exchange_(own));
    if (trouble.empty()) return;
    if (!std::ranges::max(exchange_(stops ? "stop" : "")).empty())
      throw Interrupted("stopped on request, with no room for {}: {}", what_, trouble);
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
    if (!own.empty()) own = lack_of_room_in(write);
    if (!own.empty() && seconds_now() - *full_since_ > limit)
      throw DiskFull("{}. No room was made for {} within {} (--timeout)", own, what_,
                     human_seconds(limit));
  }
}

void PatientWrite::on_first_rank(const std::function<void()>& write) {
  on_every_rank([&] {
    if (job_.rank() == 0) write();
  });
}

}  // namespace zerotrain
