#include "models/language_model.h"

#include <set>

#include "models/language_blocks.h"

namespace zerotrain {

Model build_language_model(const Architecture& architecture, const TensorParallelism& parallelism,
                           const Tuning& tuning) {
  SplitPlan plan(parallelism);
  TuningPlan tuning_plan(tuning);
  const Blueprint blueprint{architecture, plan, tuning_plan};
  Model model = {make_embedding_block(blueprint)};
  for (int64_t layer = 0; layer < architecture.layers; ++layer) {
    model.push_back(make_decoder_layer(blueprint, layer));
  }
  model.push_back(make_head_block(blueprint));
  plan.check_every_rule_matched();
  tuning_plan.check_everything_matched();
  return model;
}

std::vector<TensorSpec> tensors_of(const Model& model) {
  std::vector<TensorSpec> tensors;
  std::set<std::string> seen;
  for (const auto& block : model) {
    for (const Parameter& parameter : block->parameters()) {
      for (const Slice& piece : parameter.pieces) {
        if (seen.insert(piece.tensor).second) {
          tensors.push_back(
              {piece.tensor, piece.shape, parameter.initializer, parameter.trainable});
        }
      }
    }
  }
  return tensors;
}

}  // namespace zerotrain
