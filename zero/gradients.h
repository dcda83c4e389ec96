#pragma once

#include "comm/mesh.h"
#include "core/random.h"
#include "zero/flat_buffer.h"
#include "zero/offload_copier.h"

namespace zerotrain {

// Where a micro-batch stands among those of its step.
struct MicroStep {
  bool first = true;
  bool last = true;
  KeyedRandom rounding{0};  // of a sum in 16 bits
};

// Takes gradients from backward to their sum over micro-batches and ranks, beside the optimizer.
// Cut gradients are reduced after every micro-batch, and whole ones after the last. All ranks must
// make the same calls.
class Gradients {
 public:
  // `host_kernels` work on what is offloaded.
  Gradients(const Layout& layout, MemoryTracker& memory_tracker, OffloadCopier& copier, Mesh& mesh,
            const Kernels& kernels, const Kernels& host_kernels);

  // Waits for all work on the buffers, and lets them go.
  void release();
  // Takes the buffers that the layout lists now.
  void allocate(MemoryTracker& memory_tracker);

  // The buffer that backward adds a trainable group's gradient to.
  const Buffer& sink(int group) const { return groups_[group].sink; }
  // After `finish`, this rank's part of it is the step's sum.
  const FlatBuffer& total(int group) const;

  // Around a block's backward. `open` returns the buffers for that work to declare; `close` starts
  // the reduction and the way to the host, which overlap the next block.
  Buffers open(int block, MicroStep micro_step);
  // Whether that begins a group's sum. It zeroes the sink, but for the group's blank part.
  bool begins_sum(int group, int block, MicroStep micro_step) const;
  void close(int block, MicroStep micro_step);

  // Call after a step's last micro-batch. Adds this rank's term of the squared norm to an fp64
  // element on the device; over all ranks, every element of the model counts once.
  void finish(const Buffer& squared_norm);

 private:
  struct Group {
    Buffer sink;
    FlatBuffer on_device;  // where the sum over the ranks lands
    FlatBuffer offloaded;
  };

  // Where the micro-batches add up.
  enum class Summing : uint8_t {
    kWholeOnDevice,   // and the ranks' sums are reduced once, after the last
    kShardOnDevice,   // each is reduced
    kShardOffloaded,  // each is reduced, and sent to the optimizer's memory
  };

  Summing summing_of(int group) const;
  // Sends a finished sum on the device to an optimizer that is offloaded.
  void hand_over(int group, MicroStep micro_step);
  bool has_slot(int group) const { return layout_.gradient_buffers.buffer_of_group[group] >= 0; }
  bool counts_in_norm(int group) const;
  const Kernels& kernels_in(Memory memory) const {
    return memory == Memory::kDevice ? kernels_ : host_kernels_;
  }
  // Makes `term` the sum if it is the first, and otherwise adds it.
  void deposit(Stream& stream, const Buffer& sum, const Buffer& term, MicroStep micro_step,
               int group, size_t bucket) const;
  void reduce(int group, const Buffer& whole, MicroStep micro_step);
  void sum_across_replicas(const Buffer& part);
  void offload(int group, MicroStep micro_step);
  void reconcile_replicas(int group);
  void add_squares(const Buffer& sum, const Buffer& values) const;

  const Layout& layout_;
  Device& device_;
  OffloadCopier& copier_;
  Mesh& mesh_;
  const Kernels& kernels_;
  const Kernels& host_kernels_;
  std::vector<Group> groups_;
  Buffer staging_;
  Buffer host_squares_;  // the offloaded groups' term of the norm
  Buffer uploaded_squares_;
};

}  // namespace zerotrain
