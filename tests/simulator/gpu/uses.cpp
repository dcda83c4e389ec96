#include "tests/simulator/gpu/uses.h"

#include <map>

#include "tests/simulator/machine.h"

namespace simulator {
namespace {

struct History {
  Use write;
  std::vector<Use> reads;  // since the write, except those that a later read has waited for
};

// Each history applies from its address up to the next history's.
struct Histories : std::map<uintptr_t, History> {
  Histories() : map{{0, {}}, {UINTPTR_MAX, {}}} {}

  iterator split_at(uintptr_t address) {
    const auto before = std::prev(upper_bound(address));
    return before->first == address ? before : emplace_hint(before, address, before->second);
  }
};

std::string place_of(const Use& use) {
  const std::string number = std::to_string(use.timestamp.timeline);
  return use.gpu == kHost ? "host thread " + number
                          : "stream " + number + " of GPU " + std::to_string(use.gpu);
}

void check_order(const Use& earlier, const char* did, const Use& use, const char* does,
                 const VectorClock& clock) {
  if (clock.knows(earlier.timestamp) || (earlier.gpu == kHost && use.gpu == kHost)) return;
  ++Machine::current().count(std::max(use.gpu, earlier.gpu), Count::kRaces);
  fault(use.gpu == kHost ? "a host access to pinned memory in flight: " : "a race: ", use.name,
        " on ", place_of(use), " ", does, " what ", earlier.name, " ", did, " on ",
        place_of(earlier), ", and has not waited for that");
}

}  // namespace

void add_use(Addresses addresses, bool writes, const Use& use, const VectorClock& clock) {
  auto& histories = the<Histories>();
  const auto first = histories.split_at(addresses.first);
  const auto end = histories.split_at(addresses.second);
  const char* does = writes ? "writes" : "reads";
  for (auto part = first; part != end; ++part) {
    auto& [write, reads] = part->second;
    check_order(write, "wrote", use, does, clock);
    if (writes) {
      for (const Use& read : reads) check_order(read, "read", use, does, clock);
    } else {
      std::erase_if(reads, [&](const Use& read) { return clock.knows(read.timestamp); });
      reads.push_back(use);
    }
  }
  if (!writes) return;
  histories.erase(std::next(first), end);
  first->second = {use};
}

Addresses used_alike(uintptr_t address) {
  const auto next = the<Histories>().upper_bound(address);
  return {std::prev(next)->first, next->first};
}

void forget_uses(Addresses addresses) {
  auto& histories = the<Histories>();
  histories.erase(histories.lower_bound(addresses.first), histories.upper_bound(addresses.second));
}

}  // namespace simulator
