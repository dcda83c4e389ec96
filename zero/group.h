// Parameters that the same blocks use, and that are treated alike, form a group with one flat
// buffer. The buffer is a sequence of stripes, and each stripe is cut into an equal part for each
// data-parallel rank, so a stripe is one collective with no packing. A rank's parts, end to end,
// are its shard:
//
//   whole   | r0 r1 r2 | r0 r1 r2 | r0 r1 r2 |      shard of rank 1   | r1 | r1 | r1 |
#pragma once

#include <vector>

#include "core/slice.h"
#include "device/aten.h"
#include "kernels/nf4.h"
#include "zerotrain/block.h"

namespace zerotrain {

enum class Decay : uint8_t { kAlways, kUnlessSpared, kNever };

// A stretch of a rank's part of a stripe that is a slice of one of the model's named tensors. What
// lies between them is padding.
struct LocalSlice {
  Range in_part;
  Slice slice;
  Decay decay = Decay::kAlways;
};

struct Bucket {
  Range whole;
  Range own;       // this rank's part, in the whole buffer
  Range in_shard;  // and in the shard
  std::vector<LocalSlice> slices;
};

struct ParameterGroup {
  std::vector<int> blocks;  // that use it, in increasing order
  bool trainable = true;
  Replication replication;
  std::optional<Nf4Packing> packing;  // if it is kept in 4 bits

  std::vector<Parameter> parameters;
  std::vector<int64_t> offsets;  // of the parameters in the whole buffer
  int64_t unsharded_size = 0;
  int64_t unzeroed_size = 0;  // the first parameters, whose gradients need not be zeroed
  int parts = 1;
  std::vector<Bucket> buckets;

  bool is_sharded() const { return parts > 1; }
  int64_t shard_size() const { return unsharded_size / parts; }

  // Where these elements lie as they are stored and gathered: in words, if they are packed.
  Range stored(Range elements) const {
    return packing ? Range{packing->words(elements.begin), packing->words(elements.end)} : elements;
  }

  // Cuts it for rank `part` of `part_count`, in stripes of at most `longest` elements.
  void cut(int part, int part_count, int64_t longest);
};

// Not yet cut. Without `training`, none is trainable.
std::vector<ParameterGroup> group_parameters(const Model& model, bool training);

}  // namespace zerotrain
