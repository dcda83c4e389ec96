#include "models/language_model.h"

#include <set>

#include "models/feed_forward/layer_embedding.h"
#include "models/language_blocks.h"

namespace zerotrain {

Model build_language_model(const Architecture& architecture, const TensorParallelism& parallelism,
                           const Tuning& tuning) {
  SplitPlan plan(parallelism);
  TuningPlan tuning_plan(tuning);
  const Blueprint blueprint{architecture, plan, tuning_plan};
  Model model = {make_embedding_block(blueprint)};
  for (int64_t layer = 0; layer < architecture.depth(); ++layer) {
    model.push_back(make_decoder_layer(blueprint, layer));
  }
  model.push_back(make_head_block(blueprint));
  plan.check_every_rule_matched();
  tuning_plan.check_everything_matched();
  return model;
}

int64_t elements_multiplied(const TensorSpec& tensor, const Architecture& architecture) {
  const ModuleNames& names = architecture.names;
  const bool only_looked_up =
      tensor.name == names.positions + ".weight" ||
      tensor.name == LayerEmbedding::table_of(names) ||
      (tensor.name == names.embedding + ".weight" && !architecture.tied_head);
  if (tensor.shape.size() < 2 || only_looked_up) return 0;
  const ExpertsSpec* experts = architecture.experts();
  const int64_t size = element_count(tensor.shape);
  return experts != nullptr && is_of_experts(tensor.name) ? size / experts->count * experts->chosen
                                                          : size;
}

int64_t cache_bytes(const Architecture& architecture, const PlannedBatch& batch) {
  int64_t bytes = 0;
  for (const AttentionSpec& attention : architecture.all<AttentionSpec>())
    bytes += batch.bytes_of(2 * attention.kv_heads * attention.head_size);
  for (const DeltaNetSpec& delta_net : architecture.all<DeltaNetSpec>())
    bytes += delta_net.heads.state_bytes();
  return bytes;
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
