// Where every element of a model lies on a rank, and all that the rank allocates for that. It is
// plain arithmetic, so a plan and a run get the same sizes.
#pragma once

#include "zero/group.h"
#include "zero/options.h"
#include "zero/slots.h"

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
struct Slots : SlotPlan {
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
  Layout(const Model& model, const ZeroOptions& zero, int rank, int ranks);

  // Everything below, added up.
  Balance balance() const;
  // Of what is cut.
  int copies() const { return data_size / shard_size; }

  ZeroOptions options;
  int data_rank;
  int data_size;
  int shard_size;

  // A stage says only what is cut. With one rank to a copy nothing is, but what is offloaded
  // passes through slots all the same.
  bool cuts_optimizer;
  bool cuts_gradients;
  bool cuts_weights;

  std::vector<ParameterGroup> groups;
  std::vector<BlockLayout> blocks;
  // Backward ends there. The number of blocks, if nothing trains.
  int first_trained_block;

  std::vector<GroupStorage> storage;  // by group
  // A group that is used where it is stored has no slot.
  Slots weight_slots;
  Slots gradient_slots;
  Slots packed_slots;  // for 4-bit weights, between their gathering and their expansion
  Slots sum_slots;     // for a summed shard that is cast, until it has left for the host
  // For casting one stripe to the communication type; empty if it needs no cast.
  Allocation staging;
  Windows device_windows;
  Windows host_windows;
};

}  // namespace zerotrain
