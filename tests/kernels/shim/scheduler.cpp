#include "tests/kernels/shim/scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

namespace zerotrain::shim {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = size_t{64} << 10;

struct Barrier {
  unsigned arrived = 0;
  unsigned generation = 0;
};

struct Fiber {
  ucontext_t context{};
  std::vector<char> stack = std::vector<char>(kStackBytes);
  bool finished = false;
  float offered = 0;
};

struct Block {
  const std::function<void()>* kernel = nullptr;
  unsigned threads = 0;
  ucontext_t scheduler{};
  std::vector<Fiber> fibers = std::vector<Fiber>(kMostThreads);
  Barrier barrier;
  std::array<Barrier, kMostThreads / kWarp> warp_barriers;
  uint64_t progress = 0;
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): failures must repeat
};

Block& block() {
  static Block running;
  return running;
}

void wait_at(Barrier& barrier, unsigned participants) {
  ++block().progress;
  const unsigned generation = barrier.generation;
  if (++barrier.arrived == participants) barrier = {0, generation + 1};
  while (barrier.generation == generation)
    swapcontext(&block().fibers[threadIdx.x].context, &block().scheduler);
}

void run_thread() {
  (*block().kernel)();
  block().fibers[threadIdx.x].finished = true;
  ++block().progress;
}

void start(Fiber& fiber) {
  getcontext(&fiber.context);
  fiber.context.uc_stack = {.ss_sp = fiber.stack.data(), .ss_size = kStackBytes};
  fiber.context.uc_link = &block().scheduler;
  makecontext(&fiber.context, run_thread, 0);
  fiber.finished = false;
}

void run_block() {
  std::vector<unsigned> running(block().threads);
  std::iota(running.begin(), running.end(), 0);
  for (const unsigned thread : running) start(block().fibers[thread]);
  while (!running.empty()) {
    const uint64_t before = block().progress;
    std::ranges::shuffle(running, block().random);
    for (const unsigned thread : running) {
      threadIdx.x = thread;
      swapcontext(&block().scheduler, &block().fibers[thread].context);
    }
    if (block().progress == before)
      throw std::logic_error("threads wait at a barrier that others never reach");
    std::erase_if(running, [](unsigned thread) { return block().fibers[thread].finished; });
  }
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  if (threads == 0 || threads > kMostThreads || threads % kWarp != 0)
    throw std::logic_error("invalid block size");
  block().kernel = &kernel;
  block().threads = threads;
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block();
}

void block_barrier() { wait_at(block().barrier, block().threads); }

float exchange_in_warp(float value, int distance) {
  const unsigned thread = threadIdx.x;
  Barrier& warp = block().warp_barriers[thread / kWarp];
  block().fibers[thread].offered = value;
  wait_at(warp, kWarp);
  const float received = block().fibers[thread ^ static_cast<unsigned>(distance)].offered;
  wait_at(warp, kWarp);
  return received;
}

}  // namespace zerotrain::shim
