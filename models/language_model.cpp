#include "models/language_model.h"

#include "models/language_blocks.h"

namespace zerotrain {

Model build_language_model(const Architecture& architecture, const Parallelism& parallelism,
                           const Tuning& tuning) {
  TensorParallelPlan plan(parallelism.position.tensor, parallelism.rules);
  TuningPlan tuning_plan(tuning);
  const Blueprint blueprint{architecture, plan, tuning_plan, parallelism.position};
  Model model = {make_embedding_block(blueprint)};
  for (int64_t layer = 0; layer < architecture.depth(); ++layer) {
    model.push_back(make_decoder_layer(blueprint, layer));
  }
  model.push_back(make_head_block(blueprint));
  plan.check_every_rule_matched();
  tuning_plan.check_everything_matched();
  return model;
}

Cost cost_of(const Block& block, const PlannedBatch& batch) {
  return dynamic_cast<const LanguageBlock&>(block).cost(batch);
}

std::vector<CachedTensor> cached_tensors_of(const Block& block) {
  return dynamic_cast<const LanguageBlock&>(block).cached_tensors();
}

Cost cost_of(const Model& model, const PlannedBatch& batch) {
  Cost total;
  for (const auto& block : model) total.add(cost_of(*block, batch));
  return total;
}

}  // namespace zerotrain
