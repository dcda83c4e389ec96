// Runs several ranks as threads of the test's process, which also shows that an engine keeps no
// process-wide state.
#pragma once

#include <ATen/Parallel.h>
#include <gtest/gtest.h>

#include <functional>

#include "comm/job/job.h"
#include "device/device.h"

namespace zerotrain::test {

// scripts/gpu-check sets this variable.
inline bool on_gpu() { return environment("ZEROTRAIN_TEST_DEVICE") == "cuda"; }

// Returns how each rank failed, if it did.
inline std::vector<std::optional<Failure>> try_on_ranks(int ranks,
                                                        const std::function<void(Job&)>& body,
                                                        const TimeLimits& limits = {}) {
  const Store server = Store::serve({"127.0.0.1", 0});
  std::vector<std::optional<Failure>> failures(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      at::set_num_threads(1);
      Membership membership{rank, ranks, rank, ranks, server.address()};
      membership.launcher_serves_store = true;
      membership.limits = limits;
      Job job(membership);
      try {
        body(job);
      } catch (const std::exception& error) {
        failures[rank] = job.fail(error);
      }
    });
  }
  threads.clear();
  return failures;
}

inline void on_ranks(int ranks, const std::function<void(Job&)>& body) {
  for (const std::optional<Failure>& failure : try_on_ranks(ranks, body)) {
    if (failure) FAIL() << failure->message;
  }
}

}  // namespace zerotrain::test
