// How ranks divide the work of generation. At ZeRO stage 3, the ranks that would shard the weights
// form a pipeline instead: each takes some of the blocks whole, and activations travel between
// them. Each pipeline answers prompts of its own. At the other stages a pipeline has one stage.
#pragma once

#include "comm/mesh.h"
#include "core/slice.h"
#include "zero/options.h"
#include "zerotrain/block.h"

namespace zerotrain {

struct PipelinePosition {
  // The tensor- and expert-parallel ranks of a stage work on the same sequences.
  static PipelinePosition of(const MeshPosition& position, const ZeroOptions& zero);

  bool is_last() const { return stages.rank + 1 == stages.size; }

  MeshView stages;
  MeshView replicas;
};

// Each stage's blocks. All stages get about equally many parameters, so some may get no block.
std::vector<Range> blocks_of_stages(const Model& model, int stages);

inline Model blocks_in(const Model& model, Range blocks) {
  return {model.begin() + blocks.begin, model.begin() + blocks.end};
}

// The options of an engine that has only one stage's blocks, and so shards nothing.
ZeroOptions unsharded(ZeroOptions zero);

// The sizes that decide a generator's memory.
struct GenerationBounds {
  int64_t sequences = 1;       // at once, in one pipeline
  int64_t prefill_tokens = 1;  // in one pass
  int64_t cache_tokens = 0;    // a whole number of pages
  int64_t held_bytes = 0;      // see groups_to_hold

  // A sequence's next token must pass all stages before another can start, so a pass takes only a
  // stage's share of the sequences.
  int64_t decodes_in_a_pass(int stages) const { return ceil_div(sequences, stages); }
  int64_t tokens_in_a_pass(int stages) const { return prefill_tokens + decodes_in_a_pass(stages); }
};

}  // namespace zerotrain
