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
  // `flat` is the group's unsharded buffer.
  at::Tensor view_in(const Buffer& flat) const;

  int group = 0;
  int64_t offset = 0;
  Shape shape;
};

struct BlockLayout {
  std::vector<int> groups;
  std::vector<ParameterPlace> parameters;
};

// What is sharded among some ranks; the ZeRO stage decides nothing else. With a shard size of 1
// nothing is divided, but offloaded gradients and weights count as sharded, since they too pass
// through the buffer pools.
struct Sharding {
  Sharding(const ZeroOptions& zero, const StateRanks& state_ranks);

  StateRanks ranks;
  bool optimizer;
  bool gradients;
  bool weights;
};

struct Layout {
  Layout(const Model& model, const ZeroOptions& zero, const MeshPosition& position);

  // The sum of all the allocations that this layout lists.
  MemoryUsage usage() const;
  const Sharding& sharding_of(const ParameterGroup& group) const {
    return group.expert_parallel ? expert_sharding : sharding;
  }
  const Sharding& sharding_of(int group) const { return sharding_of(groups[group]); }
  bool offloads_weights(int group) const {
    return storage[group].weights.allocation.place.memory != Memory::kDevice;
  }
  // Whether a frozen group that is not sharded gets to its all-gather buffer only when its block
  // runs, by dequantization or by an upload. One buffer then serves all blocks.
  bool fills_on_demand(int group) const {
    return !sharding_of(group).weights && (groups[group].packing || offloads_weights(group));
  }

  ZeroOptions options;
  Sharding sharding;
  Sharding expert_sharding;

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
