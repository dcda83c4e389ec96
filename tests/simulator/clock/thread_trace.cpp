#include "tests/simulator/clock/thread_trace.h"

#include <cstring>
#include <unordered_map>
#include <utility>

#include "tests/simulator/clock/ptx_arithmetic.h"
#include "tests/simulator/gpu/memory.h"

namespace simulator {
namespace {

// These are assumed.
constexpr int kBranchCycles = 8;
constexpr int kBarrierCycles = 24;
constexpr size_t kMostBytesInL2 = 4 << 20;  // a smaller array is shared, or has just been written

constexpr int64_t kMostInstructions = 100'000'000;

// ptxas orders the instructions between two branches by their dependences, so each starts as soon
// as its operands are ready. No instruction moves above a branch, a barrier or a store.
class TracedThread {
 public:
  TracedThread(const ptx::Kernel& kernel, const KernelLaunch& launch, unsigned thread,
               std::span<const Region> arrays, const pricing::MemorySystem& memory)
      : kernel_(kernel),
        launch_(launch),
        arrays_(arrays),
        memory_(memory),
        values_(kernel.initial_values),
        ready_(values_.size()) {
    for (const auto& [name, value] : {std::pair("%tid.x", thread),
                                      {"%ntid.x", launch.threads},
                                      {"%ctaid.x", launch.blocks / 2},
                                      {"%nctaid.x", launch.blocks}}) {
      if (kernel.registers.contains(name)) values_[kernel.registers.at(name)] = value;
    }
  }

  ThreadTrace run() {
    while (next_ < kernel_.code.size()) {
      execute(kernel_.code[next_++]);
      if (trace_.instructions > kMostInstructions)
        fault("the clock finds no end to a thread of ", launch_.mangled_name);
    }
    fence(0);
    trace_.cycles = fence_;
    return trace_;
  }

 private:
  void execute(const ptx::Instruction& instruction) {
    const std::string& name = instruction.name;
    const bool is_guarded = instruction.guard >= 0;
    const bool runs =
        !is_guarded || ((values_[instruction.guard] & 1) != 0) != instruction.guard_is_negated;
    if (name == "bra") {
      // ptxas lays the code out so that most unconditional branches vanish.
      if (is_guarded) issue_and_fence(instruction, kBranchCycles);
      if (runs) next_ = values_[instruction.inputs.at(0)];
    } else if (!runs) {
      issue(instruction, {1, 0});
    } else if (name == "ret") {
      next_ = kernel_.code.size();
    } else if (name == "bar" || name == "barrier") {
      issue_and_fence(instruction, kBarrierCycles);
    } else if (name == "ld") {
      instruction.has("param") ? load_parameter(instruction) : load(instruction);
    } else if (name == "ldmatrix") {
      trace_.shared_bytes += 4 * std::ssize(instruction.outputs);
      issue(instruction, {1, memory_.l1_cycles});
    } else if (name == "cp") {
      instruction.has("wait_all") ? wait_for_copies() : copy_async(instruction);
    } else if (name == "st" || name == "atom" || name == "red") {
      store(instruction);
    } else {
      trace_.mmas += name == "mma" ? 1 : 0;
      ptx::compute(instruction, values_);
      issue(instruction, ptx::cost_of(instruction));
    }
  }

  void issue(const ptx::Instruction& instruction, ptx::Cost cost) {
    int64_t start = instruction.guard >= 0 ? std::max(fence_, ready_[instruction.guard]) : fence_;
    for (const int input : instruction.inputs) start = std::max(start, ready_[input]);
    for (const int term : instruction.address) start = std::max(start, ready_[term]);
    for (const int output : instruction.outputs) ready_[output] = start + cost.cycles;
    if (cost.instructions == 0) return;  // a renamed register waits for nothing
    trace_.instructions += cost.instructions;
    issued_until_ += cost.instructions;
    latest_start_ = std::max(latest_start_, start);
  }

  void fence(int cycles) {
    fence_ = issued_until_ = std::max(latest_start_, issued_until_) + cycles;
  }

  void issue_and_fence(const ptx::Instruction& instruction, int cycles) {
    issue(instruction, {1, 0});
    fence(cycles);
  }

  uint64_t address_of(const ptx::Instruction& instruction) const {
    uint64_t address = 0;
    for (const int term : instruction.address) address += values_[term];
    return address;
  }

  // Notes an access to global memory and returns its array. Returns null for any other memory.
  const Region* access(const ptx::Instruction& instruction, uint64_t address) {
    const auto array = std::ranges::find_if(arrays_, [&](const Region& region) {
      return address - reinterpret_cast<uintptr_t>(region.start) < region.bytes;
    });
    if (array == arrays_.end()) return nullptr;
    ++trace_.accesses.try_emplace(&instruction, address).first->second.count;
    return &*array;
  }

  void load_parameter(const ptx::Instruction& instruction) {
    const size_t bytes = instruction.type.bits / 8;
    const char* source = static_cast<const char*>(launch_.arguments[0]) + address_of(instruction);
    for (const int output : instruction.outputs) {
      uint64_t value = 0;
      std::memcpy(&value, source, bytes);
      values_[output] = ptx::extended(value, instruction.type);
      source += bytes;
    }
  }

  // An element reads as its own index. That makes ids distinct and positions ascending, so a price
  // does not depend on the data, which --no-values does not have.
  void load(const ptx::Instruction& instruction) {
    const uint64_t address = address_of(instruction);
    uint64_t index = 0;
    int cycles = memory_.l1_cycles;
    if (const Region* array = access(instruction, address)) {
      index = (address - reinterpret_cast<uintptr_t>(array->start)) / (instruction.type.bits / 8);
      if (array->steers) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        index = *static_cast<uint64_t*>(bytes_at(reinterpret_cast<void*>(address)));
      }
      cycles = std::exchange(latency_of(*array, address), memory_.l1_cycles);
    }
    count_if_shared(instruction, instruction.outputs);
    for (const int output : instruction.outputs) values_[output] = index++;
    issue(instruction, {1, cycles});
  }

  int& latency_of(const Region& array, uint64_t address) {
    const int uncached = array.bytes > kMostBytesInL2 ? memory_.dram_cycles : memory_.l2_cycles;
    return line_latencies_.try_emplace(address / 128, uncached).first->second;
  }

  // A warp's access takes a cycle for each 32 bits of a thread. Bank conflicts are not seen.
  void count_if_shared(const ptx::Instruction& instruction, const std::vector<int>& elements) {
    if (instruction.has("shared"))
      trace_.shared_bytes += std::max<int64_t>(4, std::ssize(elements) * instruction.type.bits / 8);
  }

  // 16 bytes go from the last address to shared memory, and do not stay in L1.
  void copy_async(const ptx::Instruction& instruction) {
    const uint64_t address = values_[instruction.address.back()];
    issue(instruction, {1, 0});
    trace_.shared_bytes += 16;
    if (const Region* array = access(instruction, address)) {
      const int cycles = std::exchange(latency_of(*array, address), memory_.l2_cycles);
      copied_ = std::max(copied_, std::max(latest_start_, issued_until_) + cycles);
    }
  }

  void wait_for_copies() {
    latest_start_ = std::max(latest_start_, copied_);
    fence(0);
  }

  void store(const ptx::Instruction& instruction) {
    const uint64_t address = address_of(instruction);
    if (access(instruction, address) != nullptr)
      line_latencies_.try_emplace(address / 128, memory_.l2_cycles);
    count_if_shared(instruction, instruction.inputs);
    issue_and_fence(instruction, 0);
  }

  const ptx::Kernel& kernel_;
  const KernelLaunch& launch_;
  std::span<const Region> arrays_;
  const pricing::MemorySystem& memory_;

  size_t next_ = 0;
  std::vector<uint64_t> values_;
  std::vector<int64_t> ready_;  // the cycle from which each register can be used
  std::unordered_map<uint64_t, int> line_latencies_;  // of the cache lines that it has touched
  int64_t fence_ = 0;                                 // no instruction starts before this cycle
  int64_t issued_until_ = 0;                          // at one instruction a cycle
  int64_t latest_start_ = 0;
  int64_t copied_ = 0;  // when the asynchronous copies will have arrived
  ThreadTrace trace_;
};

}  // namespace

ThreadTrace trace_thread(const ptx::Kernel& kernel, const KernelLaunch& launch, unsigned thread,
                         std::span<const Region> arrays, const pricing::MemorySystem& memory) {
  return TracedThread(kernel, launch, thread, arrays, memory).run();
}

}  // namespace simulator
