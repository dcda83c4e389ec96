// Tells slow, stuck and dead ranks apart, by the heartbeat that each rank sends twice a second.
#pragma once

#include "comm/job/failure.h"
#include "comm/job/roster.h"

namespace zerotrain {

struct Beat {
  uint64_t count = 0;     // 0 once the rank has left
  uint64_t progress = 0;  // grows whenever the rank makes progress
  uint64_t polls = 0;     // grows while the rank waits for others
  std::string phase;      // such as "in step 12"

  void publish(const Store& store, int rank) const;
  static std::optional<Beat> find(const Store& store, int rank);
  static std::vector<Beat> of_all(const Store& store, int ranks);
};

// One rank's view of all ranks' heartbeats. Time passes only through `judge`, so a rank that was
// itself stopped does not blame the others.
class Heartbeats {
 public:
  Heartbeats(std::vector<Peer> peers, int rank, const TimeLimits& limits);

  // Takes the heartbeats as they are `seconds` after the last call, and returns any failure that
  // they show.
  std::optional<Failure> judge(const std::vector<Beat>& beats, double seconds);
  // Looks for a rank on this machine whose process ended before it left the job.
  std::optional<Failure> find_dead(double silent_for = 0) const;

 private:
  struct Watched : Peer {
    Beat beat;
    double silence = 0;
    double since_waiting = 1e9;

    bool has_left() const { return beat.count == 0 && !beat.phase.empty(); }
    bool is_waiting() const { return since_waiting < 1.5; }
  };

  bool is_near(const Watched& other) const { return other.machine == ranks_[rank_].machine; }
  std::optional<Failure> find_silent_host() const;
  Failure describe_stall() const;

  std::vector<Watched> ranks_;
  int rank_;
  TimeLimits limits_;
  double stall_ = 0;
};

}  // namespace zerotrain
