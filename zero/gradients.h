#pragma once

#include "comm/mesh.h"
#include "core/random.h"
#include "kernels/weight_gradient.h"
#include "zero/flat_buffer.h"
#include "zero/offload_copier.h"

namespace zerotrain {

// A micro-batch's position within its step.
struct MicroStep {
  bool first = true;
  bool last = true;
  KeyedRandom rounding{0};  // for the stochastic rounding of a 16-bit gradient sum
  // Set if matmuls add to the unsharded sums themselves.
  std::optional<SumScales> in_matmul;
};

// Sums the gradients over micro-batches and ranks, and delivers the sum to the optimizer's memory.
// Sharded gradients are reduced after every micro-batch, and unsharded ones after the last. All
// ranks must make the same calls.
class Gradients {
 public:
  // `host_kernels` work on offloaded gradients.
  Gradients(const Layout& layout, MemoryTracker& memory_tracker, OffloadCopier& copier, Mesh& mesh,
            const Kernels& kernels, const Kernels& host_kernels);

  // Waits for all work on the buffers, and frees them.
  void release();
  // Allocates the buffers that the layout currently lists.
  void allocate(MemoryTracker& memory_tracker);

  // The buffer that backward adds a trainable group's gradient to.
  const Buffer& gradient_buffer(int group) const { return groups_[group].gradient_buffer; }
  // After `finish`, this rank's part of the returned buffer holds the step's summed gradient.
  const FlatBuffer& total(int group) const;

  // The leading part of a group's sum that backward's matmuls add to themselves, and in whose place
  // the gradient buffer is unused. The backward must declare it, unless it is undefined.
  Buffer summed_in_matmul(int group, MicroStep micro_step) const;

  // Call `open` before a block's backward, and `close` after it. `open` returns the gradient
  // buffers that the backward must declare. `close` starts the reduction and the copy to the host,
  // which overlap the next block's backward.
  Buffers open(int block, MicroStep micro_step);
  // Whether the block's backward is the first to write the group's gradient buffer. If so, `open`
  // zeroes the buffer, except for its first `unzeroed_size` elements.
  bool begins_sum(int group, int block, MicroStep micro_step) const;
  void close(int block, MicroStep micro_step);

  // Call after a step's last micro-batch. Adds this rank's part of the squared gradient norm to an
  // fp64 element on the device. Over all ranks, every element of the model counts once.
  void finish(const Buffer& squared_norm);

 private:
  struct Group {
    Buffer gradient_buffer;
    FlatBuffer on_device;  // receives the sum over the ranks
    FlatBuffer offloaded;
  };

  // Where the micro-batches' gradients are accumulated.
  enum class Summing : uint8_t {
    kUnshardedOnDevice,  // reduced once, after the last micro-batch
    kShardOnDevice,      // reduced after each micro-batch
    kShardOffloaded,     // reduced after each micro-batch, and sent to the optimizer's memory
  };

  Summing summing_of(int group) const;
  // After the last micro-batch, sends the sum from the device to an offloaded optimizer.
  void offload_final_sum(int group, MicroStep micro_step);
  bool uses_pool(int group) const { return layout_.gradient_buffers.buffer_of_group[group] >= 0; }
  // The part of a group's gradient buffer that backward writes.
  Range buffered(int group, MicroStep micro_step) const;
  bool counts_in_norm(int group) const;
  const Kernels& kernels_in(Memory memory) const {
    return memory == Memory::kDevice ? kernels_ : host_kernels_;
  }
  // Copies `term` to `sum` in a step's first micro-batch, and adds it in the others.
  void add_to_sum(Stream& stream, const Buffer& sum, const Buffer& term, MicroStep micro_step,
                  int group, size_t bucket) const;
  void reduce(int group, const Buffer& unsharded, MicroStep micro_step);
  void sum_across_replicas(const Buffer& part, Communicator& replicas);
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
  Buffer host_squares_;  // the offloaded groups' part of the squared norm
  Buffer uploaded_squares_;
};

}  // namespace zerotrain
