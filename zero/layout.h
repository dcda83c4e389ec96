// Where every element of a model lies on a rank, and all that the rank allocates for that. It is
// plain arithmetic, so a plan and a run get the same sizes.
#pragma once

#include "comm/mesh.h"
#include "zero/buffer_pool.h"
#include "zero/group.h"
#include "zero/options.h"

namespace zerotrain {

// One kind of state of one group.
struct Storage {
  Allocation allocation;
  bool whole = false;  // otherwise only this rank's shard
};

struct GroupStorage {
  Storage weights;
  std::optional<Storage> gradient;            // on the device
  std::optional<Storage> offloaded_gradient;  // beside an offloaded optimizer
  std::optional<Storage> master;              // none if the weights are their own master copy
  std::vector<Storage> moments;
};

// Memory that groups take turns in. They are its tenants.
struct BufferPool : BufferAssignment {
  DType dtype = DType::kFp32;
};

// A ring of equal buffers that state passes through on its way between memories.
struct Windows {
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

  // Everything below, added up.
  MemoryUsage usage() const;
  // How many replicas of the sharded state the ranks hold.
  int replicas() const { return ranks.size / shard_size; }

  ZeroOptions options;
  MeshView ranks;  // MeshPosition::state
  int shard_size;

  // A stage says only what is cut. With one rank to a copy nothing is, but what is offloaded
  // passes through slots all the same.
  bool shards_optimizer;
  bool shards_gradients;
  bool shards_weights;

  std::vector<ParameterGroup> groups;
  std::vector<BlockLayout> blocks;
  // Backward ends there. The number of blocks, if nothing trains.
  int first_trained_block;

  std::vector<GroupStorage> storage;  // by group
  // A group that is used where it is stored has no slot.
  BufferPool gather_buffers;
  BufferPool gradient_buffers;
  BufferPool packed_buffers;  // for 4-bit weights, between their gathering and their expansion
  BufferPool cast_buffers;    // for a summed shard that is cast, until it has left for the host
  // For casting one stripe to the communication type; empty if it needs no cast.
  Allocation staging;
  Windows device_windows;
  Windows host_windows;
};

}  // namespace zerotrain
