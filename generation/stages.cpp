#include "generation/stages.h"

#include <numeric>

#include "engine/blocks/tensor_spec.h"

namespace zerotrain {

PipelinePosition PipelinePosition::of(const MeshPosition& position, const ZeroOptions& zero) {
  const StateRanks ranks =
      position.state(zero.stage == 3 ? zero.shard_size : 1, /*of_experts=*/true);
  return {ranks.shards(), ranks.replicas()};
}

// A block goes to the stage in which its middle lies. Sizes are those of whole tensors, so that all
// tensor-parallel ranks agree.
std::vector<Range> blocks_of_stages(const Model& model, int stages) {
  std::vector<int64_t> ends = {0};
  for (const auto& block : model) {
    ends.push_back(ends.back());
    for (const TensorSpec& tensor : tensors_of({block})) ends.back() += element_count(tensor.shape);
  }
  std::vector<Range> ranges(stages, {0, std::ssize(model)});
  int64_t block = 1;
  for (int stage = 1; stage < stages; ++stage) {
    while (block + 1 < std::ssize(model) &&
           std::midpoint(ends[block], ends[block + 1]) < ends.back() / stages * stage)
      ++block;
    ranges[stage - 1].end = ranges[stage].begin = block;
  }
  return ranges;
}

ZeroOptions unsharded(ZeroOptions zero) {
  zero.shard_size = 1;
  return zero;
}

}  // namespace zerotrain
