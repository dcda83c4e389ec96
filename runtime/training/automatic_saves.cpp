#include "runtime/training/automatic_saves.h"

#include "device/timeline.h"

namespace zerotrain {
namespace {

constexpr int64_t kStepsBetweenSaves = 500;
constexpr double kSecondsBetweenClockReadings = 60;

}  // namespace

AutomaticSaves::AutomaticSaves(const RunConfig& config, Job& job) : job_(job) {
  if (!config.save_steps.given()) steps_ = kStepsBetweenSaves;
  if (steps_ || config.save_interval.given()) seconds_ = *config.save_interval;
}

void AutomaticSaves::count_from(int64_t step) {
  first_step_ = step;
  first_time_ = seconds_now();
  next_clock_step_ = step + 1;
}

// The ranks' clocks differ, and asking for rank 0's time in every step would slow short steps. So
// rank 0 says how many steps may pass before the ranks ask again.
bool AutomaticSaves::is_due(int64_t step) {
  if (steps_ && step - first_step_ >= *steps_) return true;
  if (!seconds_ || step < next_clock_step_) return false;
  const double elapsed = seconds_now() - first_time_;
  const double steps_a_second = static_cast<double>(step - first_step_) / elapsed;
  const double wait = std::min(*seconds_ - elapsed, kSecondsBetweenClockReadings);
  const int64_t own = wait > 0 ? 1 + static_cast<int64_t>(wait * steps_a_second) : 0;
  next_clock_step_ = step + std::stoll(job_.exchange(std::to_string(own)).front());
  return next_clock_step_ == step;
}

}  // namespace zerotrain
