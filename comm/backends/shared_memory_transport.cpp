// Collectives for CPU ranks on one host. Data moves in rounds: each rank writes its own mailbox,
// all ranks meet at a barrier, and each reads what it needs. Every rank alternates between two
// mailboxes, so one barrier a round is enough.
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstring>

#include "comm/job/job.h"
#include "core/file.h"
#include "kernels/kernels.h"

namespace zerotrain {
namespace {

// A mailbox is small enough to stay in the last-level cache, and large enough that barriers are
// rare.
constexpr int64_t kMailboxBytes = int64_t{1} << 20;
constexpr int64_t kHeaderBytes = 4096;

// This is faster than memcpy here: the source's or the target's cache lines are in another core's
// cache, and prefetching them hides the wait.
void copy_bytes(std::byte* target, const std::byte* source, int64_t bytes) {
  constexpr int64_t kLine = 64;
  constexpr int64_t kAhead = 2048;
  int64_t done = 0;
  for (; done + kAhead < bytes; done += kLine) {
    __builtin_prefetch(source + done + kAhead, 0, 2);
    __builtin_prefetch(target + done + kAhead, 1);
    std::memcpy(target + done, source + done, kLine);
  }
  std::copy(source + done, source + bytes, target + done);
}

// The area is an anonymous file, which the other ranks open through its creator's /proc entry. It
// has no name that could outlive the job, only this user can reach it, and /dev/shm's size does not
// limit it.
std::shared_ptr<std::byte> map_shared_area(Job& job, const Group& group, int64_t bytes) {
  Descriptor file;
  if (group.index == 0) {
    file = Descriptor(::memfd_create("zerotrain", MFD_CLOEXEC));
    if (!file.valid() || ::ftruncate(file.get(), bytes) != 0) {
      throw Error("cannot create shared memory: {}. Try --backend gloo", system_error_text());
    }
  }
  const std::string path =
      job.exchange(formatted("/proc/{}/fd/{}", ::getpid(), file.get()))[group.ranks.front()];
  if (group.index != 0) file = Descriptor(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  void* area = file.valid()
                   ? ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0)
                   : MAP_FAILED;
  if (area == MAP_FAILED) {
    // The rank that created the file may have died.
    throw PeerError("cannot map shared memory {}: {}. Try --backend gloo", path,
                    system_error_text());
  }
  std::shared_ptr<std::byte> owner(static_cast<std::byte*>(area),
                                   [bytes](std::byte* mapped) { ::munmap(mapped, bytes); });
  job.barrier();  // the creator must keep the file open until all have it
  return owner;
}

class SharedMemoryTransport final : public Transport {
 public:
  SharedMemoryTransport(Job& job, const Group& group)
      : rank_(group.index),
        size_(group.size()),
        cancellation_(job.cancellation()),
        area_(map_shared_area(job, group, kHeaderBytes + int64_t{2} * size_ * sizeof(Mailbox))) {}

  void all_gather(const at::Tensor& unsharded, const at::Tensor& part) override {
    const auto bytes = static_cast<int64_t>(part.nbytes());
    for (int64_t done = 0; done < bytes; done += kMailboxBytes) {
      const int64_t count = std::min(bytes - done, kMailboxBytes);
      const std::byte* own = bytes_of(part) + done;
      copy_bytes(outbox(), own, count);
      meet('g', bytes);
      for (int from = 0; from < size_; ++from) {
        std::byte* target = bytes_of(unsharded) + from * bytes + done;
        if (target != own) copy_bytes(target, inbox(from), count);
      }
    }
  }

  void reduce_scatter(const at::Tensor& part, const at::Tensor& unsharded) override {
    const auto bytes = static_cast<int64_t>(part.nbytes());
    reduce_parts(bytes_of(part), bytes_of(unsharded), bytes, dtype_of(unsharded));
  }

  // Every rank sums everything, in the same order, so all get the same bits.
  void all_reduce(const at::Tensor& values) override {
    const auto bytes = static_cast<int64_t>(values.nbytes());
    for (int64_t done = 0; done < bytes; done += kMailboxBytes) {
      const int64_t count = std::min(bytes - done, kMailboxBytes);
      std::byte* own = bytes_of(values) + done;
      copy_bytes(outbox(), own, count);
      meet('a', bytes);
      sum(own, count, dtype_of(values), [&](int from) { return inbox(from); });
    }
  }

  void broadcast(const at::Tensor& values, int root) override {
    const auto bytes = static_cast<int64_t>(values.nbytes());
    for (int64_t done = 0; done < bytes; done += kMailboxBytes) {
      const int64_t count = std::min(bytes - done, kMailboxBytes);
      if (rank_ == root) copy_bytes(outbox(), bytes_of(values) + done, count);
      meet('b', bytes);
      if (rank_ != root) copy_bytes(bytes_of(values) + done, inbox(root), count);
    }
  }

  // The parts differ in size, so the rounds go on for as long as any rank has more to send.
  void all_to_all(const RowsByRank& received, const RowsByRank& sent) override {
    const Tensors in = received.parts();
    const Tensors out = sent.parts();
    copy_bytes(bytes_of(in[rank_]), bytes_of(out[rank_]), static_cast<int64_t>(in[rank_].nbytes()));
    bool goes_on = true;
    for (int64_t done = 0; std::exchange(goes_on, false); done += compartment_bytes()) {
      const auto left = [&](const at::Tensor& part) {
        return static_cast<int64_t>(part.nbytes()) - done;
      };
      bool& has_more = mailbox(rank_, round_).has_more = false;
      for (int to = 0; to < size_; ++to) {
        if (to == rank_ || left(out[to]) <= 0) continue;
        copy_bytes(outbox() + compartment(rank_, to), bytes_of(out[to]) + done,
                   std::min(left(out[to]), compartment_bytes()));
        has_more |= left(out[to]) > compartment_bytes();
      }
      meet('t', done);
      for (int from = 0; from < size_; ++from) {
        goes_on |= mailbox(from, round_ - 1).has_more;
        if (from == rank_ || left(in[from]) <= 0) continue;
        copy_bytes(bytes_of(in[from]) + done, inbox(from) + compartment(from, rank_),
                   std::min(left(in[from]), compartment_bytes()));
      }
    }
  }

 private:
  struct Mailbox {
    alignas(64) char collective;
    int64_t total_bytes;
    bool has_more;  // in an all-to-all
    alignas(64) std::array<std::byte, kMailboxBytes> data;
  };

  static std::byte* bytes_of(const at::Tensor& tensor) {
    return static_cast<std::byte*>(tensor.data_ptr());
  }

  // A mailbox has a compartment for each other rank; a rank's own part never leaves its buffer.
  int64_t compartment_bytes() const { return kMailboxBytes / (size_ - 1) / 64 * 64; }
  int64_t compartment(int from, int to) const {
    return compartment_bytes() * (to < from ? to : to - 1);
  }

  void reduce_parts(std::byte* target, std::byte* parts, int64_t part_bytes, DType dtype) {
    for (int64_t done = 0; done < part_bytes; done += compartment_bytes()) {
      const int64_t count = std::min(part_bytes - done, compartment_bytes());
      const auto part = [&](int of) { return parts + of * part_bytes + done; };
      for (int to = 0; to < size_; ++to) {
        if (to != rank_) copy_bytes(outbox() + compartment(rank_, to), part(to), count);
      }
      meet('r', part_bytes);
      sum(target + done, count, dtype, [&](int from) {
        return from == rank_ ? part(rank_) : inbox(from) + compartment(from, rank_);
      });
    }
  }

  template <class Source>
  void sum(std::byte* target, int64_t bytes, DType dtype, const Source& source_of) const {
    std::vector<Array> sources(size_);
    for (int from = 0; from < size_; ++from) sources[from] = {source_of(from), dtype};
    ordered_sum_({bytes / size_of(dtype), sources.data(), size_, {target, dtype}});
  }

  Mailbox& mailbox(int rank, uint32_t round) const {
    return reinterpret_cast<Mailbox*>(area_.get() + kHeaderBytes)[2 * rank + round % 2];
  }
  std::byte* outbox() const { return mailbox(rank_, round_).data.data(); }
  std::byte* inbox(int from) const { return mailbox(from, round_ - 1).data.data(); }

  // Ends the round: returns once every rank has filled its mailbox for the same collective.
  void meet(char collective, int64_t total_bytes) {
    mailbox(rank_, round_).collective = collective;
    mailbox(rank_, round_).total_bytes = total_bytes;
    wait_for_arrivals((round_ + 1) * size_);
    for (int from = 0; from < size_; ++from) {
      const Mailbox& theirs = mailbox(from, round_);
      if (theirs.collective != collective || theirs.total_bytes != total_bytes) {
        throw Error("ranks {} and {} of a group issued different collectives", rank_, from);
      }
    }
    ++round_;
    cancellation_->advance();
  }

  void wait_for_arrivals(uint32_t expected) const {
    auto* counter = reinterpret_cast<uint32_t*>(area_.get());
    const std::atomic_ref arrivals(*counter);
    if (++arrivals == expected) {
      ::syscall(SYS_futex, counter, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
      return;
    }
    // The signed difference stays right when the counter wraps.
    for (uint32_t seen = arrivals; static_cast<int32_t>(seen - expected) < 0; seen = arrivals) {
      cancellation_->poll();
      const timespec patience{.tv_nsec = 50'000'000};
      ::syscall(SYS_futex, counter, FUTEX_WAIT, seen, &patience, nullptr, 0);
    }
  }

  int rank_;
  int size_;
  std::shared_ptr<Cancellation> cancellation_;
  std::shared_ptr<std::byte> area_;
  void (*ordered_sum_)(const OrderedSum&) = best_cpu_kernels().ordered_sum;
  uint32_t round_ = 0;
};

}  // namespace

std::shared_ptr<Transport> make_shared_memory_transport(Job& job, const Group& group) {
  return std::make_shared<SharedMemoryTransport>(job, group);
}

}  // namespace zerotrain
