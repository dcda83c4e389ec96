#include "device/timeline.h"

#include <array>
#include <chrono>

namespace zerotrain {

const char* name_of(Lane lane) {
  constexpr std::array<const char*, kLaneCount> kNames = {"compute",   "gather",     "reduce",
                                                          "upload",    "download",   "host",
                                                          "disk read", "disk write", "direct copy"};
  return kNames.at(static_cast<size_t>(lane));
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void Timeline::add(std::shared_ptr<const PendingSpan> span, EventPtr done) {
  pending_.emplace_back(std::move(span), std::move(done));
}

std::vector<Span> Timeline::take_finished() {
  std::vector<Span> finished;
  pending_.remove_if([&](const auto& entry) {
    const auto& [span, event] = entry;
    if (!event->done()) return false;
    event->wait();  // work that failed has no end
    finished.push_back({span->lane, span->label, span->reached(), span->began(), span->ended()});
    return true;
  });
  return finished;
}

}  // namespace zerotrain
