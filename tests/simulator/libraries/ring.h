// How the ranks of one NCCL communicator reach each other: a file that they all map.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <string>

namespace simulator {

class Ring {
 public:
  static constexpr int kMostRanks = 64;
  static constexpr size_t kStagingBytes = size_t{4} << 20;

  // What a rank shows the others.
  struct Member {
    std::atomic<uint32_t> barriers;  // how many it has reached
    std::atomic<bool> aborted;
    std::atomic<bool> destroyed;
    int process;  // its process's index on the machine
    int gpu;
    size_t host;
    char call[128];
    std::array<size_t, kMostRanks> sent_bytes;  // to each rank, if that call is an all-to-all
    double ready_seconds;  // the estimated time from which it could start that call
  };

  // Does not wait for the other ranks. The file is removed after the first barrier.
  Ring(const std::string& name, int size, int rank);

  int size() const { return size_; }
  int rank() const { return rank_; }
  Member& member(int rank) const { return members_[rank]; }
  Member& own() const { return member(rank_); }
  // Where a rank puts what the others read between two barriers.
  std::byte* staging_buffer(int rank) const { return staging_buffers_ + rank * kStagingBytes; }

  // Returns true once all ranks have come, and false if one never will or this one is aborted.
  // `while_absent` is called from time to time with a rank that is awaited.
  bool barrier(const std::function<void(int rank)>& while_absent);

 private:
  std::string file_;
  int size_;
  int rank_;
  Member* members_;
  std::byte* staging_buffers_;
};

}  // namespace simulator
