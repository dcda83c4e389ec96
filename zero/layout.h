// Where every element of a model lies on a rank, and everything that the rank allocates for the
// model's state. It is plain arithmetic, so a plan and a run get the same sizes.
#pragma once

#include "comm/mesh.h"
#include "zero/buffer_pool.h"
#include "zero/group.h"
#include "zero/options.h"

namespace zerotrain {

// The allocation for one kind of state of one parameter group.
struct Storage {
  Allocation allocation;
  bool unsharded = false;  // otherwise only this rank's shard
  bool is_8bit_moment = false;
};

struct GroupStorage {
  Storage weights;
  std::optional<Storage> gradient;            // on the device
  std::optional<Storage> offloaded_gradient;  // beside an offloaded optimizer
  std::optional<Storage> master;              // none if the weights are their own master copy
  std::vector<Storage> moments;
};

// Buffers that parameter groups take turns in, each group only while it is in use.
struct BufferPool : BufferAssignment {
  DType dtype = DType::kFp32;
};

// A ring of equal staging buffers, through which state moves between device, host and disk.
struct StagingRing {
  Allocation each;
  int count = 0;
};

// Where one of a block's parameters lies.
struct ParameterPlace {
  int group = 0;
  int64_t offset = 0;
  Shape shape;
};

struct BlockLayout {
  std::vector<int> groups;
  std::vector<ParameterPlace> parameters;
};

struct Layout {
  Layout(const Model& model, const ZeroOptions& zero, MeshView state_ranks);

  // The sum of all the allocations that this layout lists.
  MemoryUsage usage() const;
  // How many replicas of the sharded state the ranks hold.
  int replicas() const { return ranks.size / shard_size; }
  // With nothing to upload or all-gather, a 4-bit group is not prefetched. So one buffer serves all
  // blocks.
  bool expands_on_demand(const ParameterGroup& group) const {
    return group.packing && !shards_weights;
  }

  ZeroOptions options;
  MeshView ranks;  // MeshPosition::state
  int shard_size;

  // The ZeRO stage decides only what is sharded. With a shard size of 1 nothing is divided, but
  // offloaded gradients and weights count as sharded, since they too pass through the buffer pools.
  bool shards_optimizer;
  bool shards_gradients;
  bool shards_weights;

  std::vector<ParameterGroup> groups;
  std::vector<BlockLayout> blocks;
  // The block at which backward ends. If nothing trains, it is the number of blocks.
  int first_trained_block;

  std::vector<GroupStorage> storage;  // by group
  // A group that is used where it is stored has no buffer in these pools.
  BufferPool gather_buffers;
  BufferPool gradient_buffers;
  BufferPool packed_buffers;  // for 4-bit weights, between all-gather and dequantization
  BufferPool cast_buffers;  // for a reduced shard in the communication type, until it is offloaded
  // The buffer in which one bucket is cast to the communication type; empty if no cast is needed.
  Allocation staging;
  StagingRing device_ring;
  StagingRing host_ring;
};

}  // namespace zerotrain
