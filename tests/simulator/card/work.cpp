#include "tests/simulator/card/work.h"

#include <driver_types.h>

#include <cstring>
#include <deque>
#include <thread>

#include "tests/simulator/card/host_access.h"
#include "tests/simulator/card/host_threads.h"
#include "tests/simulator/card/memory.h"

namespace simulator {
namespace {

struct Contexts {
  Contexts() {
    watch_host_threads();
    catch_host_accesses();
  }

  std::deque<Stream> streams;
  std::vector<std::pair<Moment, const std::atomic<bool>*>> hold_ups;
};

std::array<std::atomic<Stream*>, kMostCards> default_streams;

}  // namespace

int& current_device() {
  thread_local int device = 0;
  return device;
}

int current_card() {
  if (visible_cards().empty()) fault("a card is used, though CUDA_VISIBLE_DEVICES leaves none");
  const int card = visible_cards()[current_device()];
  const Lock lock;
  if (!has_context(card))
    default_streams[card] = &the<Contexts>().streams.emplace_back(Stream{card});
  return card;
}

bool has_context(int card) { return default_streams[card] != nullptr; }

Stream* new_stream() {
  const Lock lock;
  return &the<Contexts>().streams.emplace_back(Stream{current_card()});
}

Stream& stream_of(Stream* handle) {
  // NOLINTBEGIN(performance-no-int-to-ptr)
  if (handle == cudaStreamPerThread) fault("cudaStreamPerThread is not simulated");
  return handle == nullptr || handle == cudaStreamLegacy ? *default_streams[current_card()]
                                                         : *handle;
  // NOLINTEND(performance-no-int-to-ptr)
}

Work::Work(Stream* handle, const char* name) : name_(name) {
  const Lock lock;
  Stream& stream = stream_of(handle);
  stream.clock.learn(host_thread().clock);
  ++host_thread().launches;
  card_ = stream.card;
  moment_ = stream.clock.tick(stream.now);
  clock_ = stream.clock;
}

bool Work::touch(std::span<const Region> regions) const {
  const Lock lock;
  bool computes = true;
  for (const auto& [start, bytes, written] : regions) {
    if (bytes == 0) continue;
    const Allocation* allocation = allocation_at(start);
    const auto begin = reinterpret_cast<uintptr_t>(start);
    if (!is_name(start)) fault(name_, " on card ", card_, " is given the host's memory, ", start);
    if (allocation == nullptr || begin + bytes > allocation->end)
      fault(name_, " reaches outside any allocation: ", bytes, " bytes at ", start);
    if (allocation->card != card_ && allocation->card != kPinned)
      fault("another card's memory: ", name_, " on card ", card_, " touches card ",
            allocation->card);
    add_use({begin, begin + bytes}, written, {moment_, name_, card_}, clock_);
    if (allocation->card == kPinned) guard_from_host({begin, begin + bytes});
    computes = computes && !allocation->hollow;
  }
  for (const auto& [start, bytes, written] : regions) {
    if (!computes && written && bytes > 0 && !allocation_at(start)->hollow)
      std::memset(bytes_at(start), 0, bytes);
  }
  return computes;
}

DryRun*& dry_run() {
  thread_local DryRun* run = nullptr;
  return run;
}

const Work& launch_foreign(Stream* handle, const char* name) {
  if (dry_run() == nullptr) fault(name, " is not simulated outside LibTorch's operators");
  const Work& work = dry_run()->launch_on(handle);
  work.count(Count::kKernelLaunches);
  return work;
}

void hold_up(const Work& work, const std::atomic<bool>& ended) {
  const Lock lock;
  the<Contexts>().hold_ups.emplace_back(work.moment(), &ended);
}

bool is_held_up(const Clock& clock) {
  const Lock lock;
  return std::ranges::any_of(the<Contexts>().hold_ups, [&](const auto& hold_up) {
    return clock.knows(hold_up.first) && !*hold_up.second;
  });
}

Clock clock_of_card(int card) {
  const Lock lock;
  Clock clock;
  for (const Stream& stream : the<Contexts>().streams) {
    if (stream.card == card) clock.learn(stream.clock);
  }
  return clock;
}

void wait_for(const Clock& clock, int card) {
  while (is_held_up(clock)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const Lock lock;
  Clock& known = host_thread().clock;
  if (!known.knows(clock)) ++Machine::current().count(card, Count::kHostWaits);
  known.learn(clock);
}

}  // namespace simulator
