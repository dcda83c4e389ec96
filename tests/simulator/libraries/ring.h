// How the ranks of one NCCL communicator reach each other: a file that they all map.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <string>

namespace simulator {

class Ring {
 public:
  static constexpr int kMostRanks = 64;
  static constexpr size_t kSlotBytes = size_t{4} << 20;

  // What a rank shows the others.
  struct Member {
    std::atomic<uint32_t> meetings;  // that it has come to
    std::atomic<bool> aborted;
    std::atomic<bool> destroyed;
    int seat;  // of its process
    int gpu;
    size_t host;
    char call[128];
  };

  // Returns at once. The file is gone when the first meeting is over.
  Ring(const std::string& name, int size, int rank);

  int size() const { return size_; }
  int rank() const { return rank_; }
  Member& member(int rank) const { return members_[rank]; }
  Member& own() const { return member(rank_); }
  // Where a rank puts what the others read between two meetings.
  std::byte* slot(int rank) const { return slots_ + rank * kSlotBytes; }

  // Returns true once all ranks have come, and false if one never will or this one is aborted.
  // `while_absent` is told from time to time of a rank that is awaited.
  bool meet(const std::function<void(int rank)>& while_absent);

 private:
  std::string file_;
  int size_;
  int rank_;
  Member* members_;
  std::byte* slots_;
};

}  // namespace simulator
