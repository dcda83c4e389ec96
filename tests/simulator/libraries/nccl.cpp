// NCCL. A collective blocks its host thread until all ranks have called it. If one of them is gone
// it returns, as NCCL's does, and its kernel stalls the stream until the communicator is aborted.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <nccl.h>
#include <unistd.h>

#include <cstring>
#include <set>
#include <utility>

#include "tests/simulator/clock/timeline.h"
#include "tests/simulator/gpu/memory.h"
#include "tests/simulator/gpu/work.h"
#include "tests/simulator/libraries/ring.h"

// A communicator is never freed, since another thread may be inside a collective when it is
// aborted.
struct ncclComm : simulator::Ring {
  using Ring::Ring;

  std::atomic<bool> running = false;      // whether it has a kernel, which may be stuck for good
  std::atomic<int64_t> buffer_bytes = 0;  // on the GPU
  double start_seconds = 0;  // the estimated time at which all ranks were ready for its last call
};

namespace simulator {
namespace {

// Under --no-values, the ranks only compare their calls if a part is larger than this.
constexpr size_t kMostBytesWithoutValues = size_t{1} << 20;

struct Communicators : std::vector<ncclComm*> {};

std::atomic<const char*> last_error = "";

thread_local int group_depth = 0;
// What this thread has aborted and launched in its present group of calls.
thread_local int aborted_gpu = -1;
thread_local const ncclComm* launched_for = nullptr;

bool is_same_rank(const Ring::Member& a, const Ring::Member& b) {
  return a.process == b.process && a.gpu == b.gpu;
}

void check_it_may_come(const Ring& ring, int absent) {
  const Ring::Member& other = ring.member(absent);
  const auto is_absent = [&] { return other.barriers < ring.own().barriers; };
  if (other.destroyed && is_absent())
    fault("collectives that differ between ranks: rank ", ring.rank(), " calls ", ring.own().call,
          ", and rank ", absent, " has destroyed the communicator");
  const Lock lock;
  for (const ncclComm* elsewhere : the<Communicators>()) {
    if (elsewhere->running || !is_same_rank(elsewhere->own(), ring.own())) continue;
    for (int rank = 0; rank < elsewhere->size(); ++rank) {
      const Ring::Member& there = elsewhere->member(rank);
      if (is_same_rank(there, other) && there.barriers > elsewhere->own().barriers &&
          !there.aborted && is_absent())
        fault("collectives that differ between ranks: rank ", ring.rank(), " calls ",
              ring.own().call, ", while rank ", absent, " calls ", there.call,
              " on another communicator");
    }
  }
}

bool barrier(Ring& ring) {
  return ring.barrier([&](int absent) { check_it_may_come(ring, absent); });
}

// As on a ring, every partial sum is rounded to the type that travels.
template <class Number>
void reduce(std::byte* total, const std::byte* term, size_t bytes, ncclRedOp_t operation,
            int divisor) {
  auto* sums = reinterpret_cast<Number*>(total);
  const auto* terms = reinterpret_cast<const Number*>(term);
  for (size_t i = 0; i < bytes / sizeof(Number); ++i) {
    sums[i] = operation == ncclMax ? std::max(sums[i], terms[i]) : Number(sums[i] + terms[i]);
    if (divisor > 1) sums[i] = sums[i] / divisor;
  }
}

struct Type {
  const char* name;
  size_t bytes;
  decltype(&simulator::reduce<float>) reduce;
};

Type type_of(ncclDataType_t type) {
  if (type == ncclFloat64) return {"fp64", 8, reduce<double>};
  if (type == ncclFloat32) return {"fp32", 4, reduce<float>};
  if (type == ncclBfloat16) return {"bf16", 2, reduce<c10::BFloat16>};
  if (type == ncclFloat16) return {"fp16", 2, reduce<c10::Half>};
  if (type == ncclInt64) return {"int64", 8, reduce<int64_t>};
  if (type == ncclInt32) return {"int32", 4, reduce<int32_t>};
  if (type == ncclInt8) return {"int8", 1, reduce<int8_t>};
  if (type == ncclUint8) return {"uint8", 1, reduce<uint8_t>};
  fault("NCCL's type ", type, " is not simulated");
}

// A collective's input and its output each hold one part of `count` elements, or one for every
// rank.
struct Collective {
  const char* name;
  const void* input;
  void* output;
  size_t count;
  Type type;
  int input_parts = 1;
  int output_parts = 1;
  std::optional<int> root;
  ncclRedOp_t operation = ncclSum;
  int rounds = 1;  // around the ring

  size_t part_bytes() const { return count * type.bytes; }
};

void check_overlap(const Collective& call, int rank) {
  const auto* input = static_cast<const std::byte*>(call.input);
  const auto* output = static_cast<const std::byte*>(call.output);
  const size_t part = call.part_bytes();
  const bool apart =
      input + call.input_parts * part <= output || output + call.output_parts * part <= input;
  const bool in_place = input + (call.input_parts > 1 ? rank * part : 0) ==
                        output + (call.output_parts > 1 ? rank * part : 0);
  if (!apart && !in_place) fault(call.name, "'s buffers overlap, but not in NCCL's in-place form");
}

std::string describe(const Collective& call) {
  return std::string(call.name) + " of " + std::to_string(call.count) + " x " + call.type.name +
         (call.root ? " from rank " + std::to_string(*call.root) : "");
}

bool agree_on(const std::string& call, ncclComm& ring) {
  std::snprintf(ring.own().call, sizeof ring.own().call, "%s", call.c_str());
  if (!barrier(ring)) return false;
  for (int rank = 0; rank < ring.size(); ++rank) {
    if (std::strcmp(ring.member(rank).call, ring.own().call) != 0)
      fault("collectives that differ between ranks: rank ", ring.rank(), " calls ", ring.own().call,
            ", and rank ", rank, " calls ", ring.member(rank).call);
    ring.start_seconds = std::max(ring.start_seconds, ring.member(rank).ready_seconds);
  }
  return true;
}

// Exchanges one chunk of every part at a time.
bool exchange(const Collective& call, ncclComm& ring, bool has_input, bool wants_output) {
  const auto* input = static_cast<const std::byte*>(bytes_at(call.input));
  auto* output = static_cast<std::byte*>(bytes_at(call.output));
  const size_t part = call.part_bytes();
  const size_t chunk = Ring::kStagingBytes / call.input_parts / 8 * 8;
  if (!Machine::current().specification().values && part > kMostBytesWithoutValues)
    return agree_on(describe(call), ring) && barrier(ring);
  for (size_t begin = 0; begin == 0 || begin < part; begin += chunk) {
    const size_t bytes = std::min(chunk, part - begin);
    for (int i = 0; has_input && i < call.input_parts; ++i)
      std::memcpy(ring.staging_buffer(ring.rank()) + i * bytes, input + i * part + begin, bytes);
    if (!(begin == 0 ? agree_on(describe(call), ring) : barrier(ring))) return false;
    for (int rank = 0; wants_output && rank < ring.size(); ++rank) {
      const std::byte* theirs =
          ring.staging_buffer(rank) + (call.input_parts > 1 ? ring.rank() * bytes : 0);
      if (call.output_parts > 1) {
        std::memcpy(output + rank * part + begin, theirs, bytes);
      } else if (rank == call.root.value_or(0)) {
        std::memcpy(output + begin, theirs, bytes);
      } else if (!call.root) {
        const bool divides = call.operation == ncclAvg && rank + 1 == ring.size();
        call.type.reduce(output + begin, theirs, bytes, call.operation, divides ? ring.size() : 1);
      }
    }
    if (!barrier(ring)) return false;
  }
  return true;
}

// As in NCCL, an algorithm gets its buffers at its first use, and which one runs depends on the
// size. The sizes at which that changes here are only examples.
bool connect(ncclComm& ring, size_t message_bytes) {
  constexpr int64_t kMiB = 1 << 20;
  const auto bytes = static_cast<int64_t>(message_bytes);
  Machine& machine = Machine::current();
  const char* limit = std::getenv("NCCL_MAX_NCHANNELS");
  const int64_t channels =
      std::min(bytes < kMiB ? 2 : 24, limit != nullptr ? std::stoi(limit) : INT32_MAX);
  const int capability = machine.specification().capability;
  const bool nvls =
      (capability == 90 || capability == 100) && ring.size() > 2 && bytes >= 16 * kMiB;
  const int64_t missing = (12 * channels + (nvls ? 256 : 0)) * kMiB - ring.buffer_bytes;
  if (ring.size() == 1 || missing <= 0) return true;
  if (!machine.take_bytes(ring.own().gpu, missing)) return false;
  ring.buffer_bytes += missing;
  return true;
}

void free_buffers(ncclComm& ring) {
  Machine::current().return_bytes(ring.own().gpu, ring.buffer_bytes.exchange(0));
}

// What all kinds of call have in common.
struct Launch {
  const char* name;
  std::vector<Region> regions;
  size_t bytes;  // of the larger buffer
  int rounds;
  // Moves the data, and the values too if they are to be computed. False means that a rank is gone.
  std::function<bool(bool computes)> exchange;
};

ncclResult_t run(const Launch& call, ncclComm_t ring, cudaStream_t stream) {
  if (ring->own().destroyed) fault(call.name, " uses a communicator that was destroyed");
  if (!connect(*ring, call.bytes)) {
    last_error = "Cuda failure 2 'out of memory'";
    return ncclUnhandledCudaError;
  }
  Work work(stream, call.name);
  if (work.gpu() != ring->own().gpu)
    fault(call.name, " is given a stream of GPU ", work.gpu(), " and a communicator of GPU ",
          ring->own().gpu);
  const bool computes = work.touch(call.regions);
  const int launches = group_depth == 0 || std::exchange(launched_for, ring) != ring ? 1 : 0;
  work.count(Count::kKernelLaunches, launches);
  work.count(Count::kCollectiveBytes, call.bytes);
  ring->own().ready_seconds = work.clock().seconds();
  // A collective behind a stuck kernel never starts.
  const bool was_stuck = ring->running.exchange(true);
  if (was_stuck || is_stalled(work.clock()) || !call.exchange(computes)) {
    stall(work, ring->own().aborted);
  } else {
    ring->running = false;
    charge_for(work, pricing::Collective{1.0 * call.bytes, ring->size(), call.rounds},
               {launches, ring->start_seconds});
  }
  return ncclSuccess;
}

ncclResult_t run(const Collective& call, ncclComm_t ring, cudaStream_t stream) {
  check_overlap(call, ring->rank());
  const bool has_input = call.root.value_or(ring->rank()) == ring->rank();
  const size_t part = call.part_bytes();
  return run(Launch{call.name,
                    {{call.input, has_input ? call.input_parts * part : 0},
                     {call.output, call.output_parts * part, true}},
                    std::max(call.input_parts, call.output_parts) * part,
                    call.rounds,
                    [&](bool computes) { return exchange(call, *ring, has_input, computes); }},
             ring, stream);
}

// The sends and receives of a group of calls. Only an all-to-all is simulated: one of each for
// every rank, in the order of the ranks.
struct AllToAll {
  void add(std::vector<Region>& transfers, Region region, int peer, ncclComm_t of,
           cudaStream_t on) {
    if (group_depth == 0 || peer != std::ssize(transfers) || (ring != nullptr && ring != of))
      fault("ncclSend and ncclRecv are simulated only as an all-to-all");
    std::tie(ring, stream) = std::pair(of, on);
    transfers.push_back(region);
  }

  // Returns the size of the largest part of any rank.
  size_t check_sizes() const {
    size_t largest = 0;
    for (int rank = 0; rank < ring->size(); ++rank) {
      const auto& theirs = ring->member(rank).sent_bytes;
      if (theirs[ring->rank()] != received[rank].bytes)
        fault("collectives that differ between ranks: rank ", rank, " sends ", theirs[ring->rank()],
              " bytes, and rank ", ring->rank(), " receives ", received[rank].bytes);
      largest = std::max(largest, std::ranges::max(theirs));
    }
    return largest;
  }

  bool exchange(bool computes) const {
    for (int rank = 0; rank < ring->size(); ++rank) ring->own().sent_bytes[rank] = sent[rank].bytes;
    if (!agree_on("an all-to-all", *ring)) return false;
    const size_t largest = check_sizes();
    if (!barrier(*ring)) return false;
    if (!Machine::current().specification().values && largest > kMostBytesWithoutValues)
      return true;
    const size_t chunk = Ring::kStagingBytes / ring->size();
    for (size_t begin = 0; begin < largest; begin += chunk) {
      const auto part_of = [&](const Region& region) {
        if (region.bytes <= begin) return std::span<std::byte>();
        return std::span(static_cast<std::byte*>(bytes_at(region.start)) + begin,
                         std::min(chunk, region.bytes - begin));
      };
      for (int to = 0; to < ring->size(); ++to)
        std::ranges::copy(part_of(sent[to]), ring->staging_buffer(ring->rank()) + to * chunk);
      if (!barrier(*ring)) return false;
      for (int from = 0; computes && from < ring->size(); ++from) {
        const std::span target = part_of(received[from]);
        std::copy_n(ring->staging_buffer(from) + ring->rank() * chunk, target.size(),
                    target.data());
      }
      if (!barrier(*ring)) return false;
    }
    return true;
  }

  ncclResult_t launch() const {
    if (ring == nullptr) return ncclSuccess;
    if (std::ssize(sent) != ring->size() || std::ssize(received) != ring->size())
      fault("ncclSend and ncclRecv are simulated only as an all-to-all");
    Launch call{"all-to-all", {}, 0, 1, [this](bool computes) { return exchange(computes); }};
    for (const std::vector<Region>* side : {&sent, &received}) {
      size_t bytes = 0;
      for (const Region& region : *side) bytes += call.regions.emplace_back(region).bytes;
      call.bytes = std::max(call.bytes, bytes);
    }
    return run(call, ring, stream);
  }

  ncclComm_t ring = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Region> sent;
  std::vector<Region> received;
};

thread_local AllToAll all_to_all;

ncclRedOp_t checked(ncclRedOp_t operation) {
  if (operation != ncclSum && operation != ncclAvg && operation != ncclMax)
    fault("NCCL's reduction ", operation, " is not simulated");
  return operation;
}

// An abort frees memory, and that waits for every kernel on the GPU.
void finish_aborts() {
  const Lock lock;
  const int gpu = std::exchange(aborted_gpu, -1);
  for (const ncclComm* other : the<Communicators>()) {
    if (other->own().gpu == gpu && other->running && !other->own().aborted)
      fault("ncclCommAbort would hang, since another communicator is stuck in ", other->own().call,
            ". Abort them in one group");
  }
}

}  // namespace
}  // namespace simulator

using namespace simulator;

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> made = 0;
  std::snprintf(id->internal, sizeof id->internal, "ring-%d-%d", ::getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* created, int size, ncclUniqueId id, int rank) {
  if (size > Ring::kMostRanks) fault("a communicator of ", size, " ranks is not simulated");
  if (rank < 0 || rank >= size) return ncclInvalidArgument;
  auto* ring = new ncclComm(id.internal, size, rank);
  const char* host = std::getenv("NCCL_HOSTID");
  ring->own().host = std::hash<std::string_view>()(host != nullptr ? host : "");
  ring->own().gpu = current_gpu();
  if (!ring->barrier([](int /*absent*/) {})) return ncclRemoteError;
  std::set<std::pair<size_t, int>> gpus;
  for (int i = 0; i < size; ++i) gpus.emplace(ring->member(i).host, ring->member(i).gpu);
  if (std::ssize(gpus) < size) return ncclInvalidUsage;  // two ranks on one GPU
  const Lock lock;
  *created = the<Communicators>().emplace_back(ring);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* created, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* /*config*/) {
  return ncclCommInitRank(created, size, id, rank);
}

ncclResult_t ncclCommCount(ncclComm_t ring, int* size) {
  *size = ring->size();
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t ring, int* rank) {
  *rank = ring->rank();
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t /*ring*/) { return ncclSuccess; }

ncclResult_t ncclCommDestroy(ncclComm_t ring) {
  wait_for(clock_of_gpu(ring->own().gpu), ring->own().gpu);
  ring->own().destroyed = true;
  free_buffers(*ring);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t ring) {
  ring->own().aborted = true;
  free_buffers(*ring);
  aborted_gpu = ring->own().gpu;
  if (group_depth == 0) finish_aborts();
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth > 0) return ncclSuccess;
  launched_for = nullptr;
  finish_aborts();
  return std::exchange(all_to_all, {}).launch();
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t ring, cudaStream_t stream) {
  all_to_all.add(all_to_all.sent, {input, count * type_of(type).bytes}, peer, ring, stream);
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t ring,
                      cudaStream_t stream) {
  all_to_all.add(all_to_all.received, {output, count * type_of(type).bytes, true}, peer, ring,
                 stream);
  return ncclSuccess;
}

// Ranks of one host do not notice that a peer has died.
ncclResult_t ncclCommGetAsyncError(ncclComm_t /*ring*/, ncclResult_t* error) {
  return *error = ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t /*ring*/) { return last_error; }

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t ring, cudaStream_t stream) {
  return run(Collective{"ncclAllGather", input, output, count, type_of(type), 1, ring->size()},
             ring, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t ring, cudaStream_t stream) {
  return run(Collective{"ncclReduceScatter", input, output, count, type_of(type), ring->size(), 1,
                        std::nullopt, checked(operation)},
             ring, stream);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t ring, cudaStream_t stream) {
  return run(Collective{"ncclAllReduce", input, output, count, type_of(type), 1, 1, std::nullopt,
                        checked(operation), 2},
             ring, stream);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t ring, cudaStream_t stream) {
  return run(Collective{"ncclBroadcast", input, output, count, type_of(type), 1, 1, root}, ring,
             stream);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t ring,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, ring, stream);
}
