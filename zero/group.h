// Parameters that the same blocks use, and that are treated alike, form a group with one flat
// buffer. The buffer is a sequence of buckets, and each bucket is sharded into an equal part for
// each data-parallel rank, so a bucket is one collective with no packing. A rank's parts, end to
// end, are its shard:
//
//   unsharded   | r0 r1 r2 | r0 r1 r2 | r0 r1 r2 |      shard of rank 1   | r1 | r1 | r1 |
#pragma once

#include <vector>

#include "core/slice.h"
#include "device/aten.h"
#include "kernels/nf4.h"
#include "zerotrain/block.h"

namespace zerotrain {

enum class Decay : uint8_t { kAlways, kUnlessExempt, kNever };

// A range of a rank's part of a bucket that holds a slice of one of the model's named tensors. Any
// gap between such ranges is padding.
struct LocalSlice {
  Range in_part;
  Slice slice;
  Decay decay = Decay::kAlways;
  Range moment_words;  // where its 8-bit moments lie in the part's; each slice starts a new block
};

struct Bucket {
  Range unsharded;
  Range own;       // this rank's part, as a range of the unsharded buffer
  Range in_shard;  // this rank's part, as a range of its shard
  std::vector<LocalSlice> slices;
  Range moment_words;  // where the part's 8-bit moments lie in the shard's
};

struct ParameterGroup {
  std::vector<int> blocks;  // the blocks that use the group, in increasing order
  bool trainable = true;
  Replication replication;
  bool expert_parallel = false;
  std::optional<Nf4Packing> packing;  // set if the weights are stored in 4 bits

  std::vector<Parameter> parameters;
  std::vector<int64_t> offsets;  // where each parameter starts in the unsharded buffer
  int64_t unsharded_size = 0;
  // The size of the leading parameters whose gradients backward overwrites, so that they need no
  // zeroing.
  int64_t unzeroed_size = 0;
  // The size of the first of those, whose matmuls can add straight to the sum over passes.
  int64_t summed_in_matmul_size = 0;
  int parts = 1;
  std::vector<Bucket> buckets;

  bool is_sharded() const { return parts > 1; }
  int64_t shard_size() const { return unsharded_size / parts; }

  // The range that `elements` take up when stored or gathered. For 4-bit weights it counts 32-bit
  // words.
  Range stored(Range elements) const {
    return packing ? Range{packing->words(elements.begin), packing->words(elements.end)} : elements;
  }

  // Shards the group for rank `part` of `part_count`, in buckets of at most `longest` elements.
  void shard(int part, int part_count, int64_t longest);
};

// Returns the model's parameter groups, not yet sharded. Without `training`, no group is trainable.
std::vector<ParameterGroup> group_parameters(const Model& model, bool training);

}  // namespace zerotrain
