// Where every element of a model lies on a rank. Plain arithmetic: nothing here allocates.
//
// Parameters that the same blocks use, and that are treated alike, form a group with one flat
// buffer. The buffer is a sequence of stripes, and each stripe is cut into an equal part for each
// data-parallel rank, so a stripe is one collective with no packing. A rank's parts, end to end,
// are its shard:
//
//   whole   | r0 r1 r2 | r0 r1 r2 | r0 r1 r2 |      shard of rank 1   | r1 | r1 | r1 |
#pragma once

#include <vector>

#include "core/dtype.h"
#include "models/block.h"
#include "zero/slots.h"

namespace zerotrain {

struct ZeroOptions {
  int stage = 0;
  int64_t bucket_size = 500'000'000;  // the most elements in one collective
  DType dtype = DType::kFp32;
  DType communication_dtype = DType::kFp32;
  DType accumulation_dtype = DType::kFp32;
  bool training = true;  // otherwise there are no gradients and no optimizer
};

// Consecutive elements that belong to this rank.
struct Extent {
  int64_t in_whole = 0;
  int64_t in_shard = 0;
  int64_t size = 0;
};

struct Stripe {
  Range whole;
  Extent own;
};

// A stretch of the shard that the optimizer treats alike. It may include padding, which stays zero.
struct Segment {
  Extent own;
  bool bias_or_norm = false;
};

// A stretch of the shard that is a slice of one of the model's named tensors.
struct HeldSlice {
  Extent own;
  Slice slice;
};

struct ParameterGroup {
  std::vector<int> blocks;  // that use it, in increasing order
  bool trainable = true;
  Replication replication;

  std::vector<Parameter> parameters;
  std::vector<int64_t> offsets;  // of the parameters in the whole buffer
  int64_t whole_size = 0;
  int64_t shard_size = 0;
  std::vector<Stripe> stripes;
  std::vector<Segment> segments;
  std::vector<HeldSlice> slices;

  bool is_cut() const { return shard_size < whole_size; }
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

  ZeroOptions options;
  int data_rank;
  int data_size;

  // A stage says only what is cut. With one data-parallel rank, nothing is.
  bool cuts_optimizer;
  bool cuts_gradients;
  bool cuts_weights;

  std::vector<ParameterGroup> groups;
  std::vector<BlockLayout> blocks;

  // Their tenants are the groups. A group that is used where it is stored has no slot.
  SlotPlan weight_slots;
  SlotPlan gradient_slots;
  // For casting one stripe to the communication type; 0 if it needs no cast.
  int64_t staging_size = 0;
};

}  // namespace zerotrain
