// The memory of what one stage's blocks keep of their sequences.
#pragma once

#include "device/memory_tracker.h"
#include "engine/blocks/cached_pass.h"
#include "generation/scheduler.h"

namespace zerotrain {

struct CacheOptions {
  GenerationBounds bounds;
  DType dtype = DType::kFp32;
  int64_t marked_tokens =
      0;  // the vocabulary, if the sampler must know which tokens a sequence has
};

// Everything that a GenerationCache of these blocks allocates.
std::vector<Allocation> cache_allocations(const Model& blocks, const CacheOptions& options);

class GenerationCache {
 public:
  GenerationCache(const Model& blocks, const CacheOptions& options, MemoryTracker& memory_tracker);

  const std::shared_ptr<BlockCache>& of_blocks() const { return of_blocks_; }
  // [slots, vocabulary]: whether a sequence has a token. Undefined unless tokens are marked.
  at::Tensor marks() const;

  // Makes the pass's copies, and clears its slots.
  void prepare(const ScheduledPass& pass) const;
  // Marks each token for its slot.
  void mark(const at::Tensor& slots, const at::Tensor& ids) const;

 private:
  int64_t marked_tokens_;
  std::shared_ptr<BlockCache> of_blocks_ = std::make_shared<BlockCache>();
  Tensors by_page_;
  Tensors by_slot_;  // the last has the marks, if there are any
};

}  // namespace zerotrain
