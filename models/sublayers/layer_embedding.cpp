// Gemma 4's per-layer embeddings. Their table and their projection belong to the model, but a layer
// holds only its own part of both, so no block has to gather the whole table.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include <cmath>
#include <numbers>

#include "core/text.h"
#include "kernels/activation.h"
#include "kernels/embedding.h"
#include "models/sublayers/sublayer.h"

namespace zerotrain {
namespace {

class LayerEmbedding final : public Sublayer {
 public:
  LayerEmbedding(const LayerEmbeddingSpec& spec, const Blueprint& blueprint,
                 ParameterList& parameters, int64_t layer)
      : spec_(spec),
        hidden_size_(blueprint.architecture.hidden_size),
        padding_id_(blueprint.architecture.padding_id),
        norm_(blueprint, parameters,
              {blueprint.architecture.names.base + "per_layer_projection_norm", spec.size,
               blueprint.plan.replicated()}),
        output_norm_(blueprint, parameters,
                     blueprint.architecture.names.of_layer(layer) + "post_per_layer_input_norm") {
    const Architecture& model = blueprint.architecture;
    const auto add_own_part = [&](const std::string& tensor, const Shape& shape, size_t dim) {
      blueprint.plan.partitions({{{tensor}, PartitionType::kNone}});
      Parameter part{formatted("{} of layer {}", tensor, layer), shape};
      part.shape[dim] = spec.size;
      part.pieces = {Slice::of_box(
          tensor, shape, Box::along(shape, dim, Range{layer, layer + 1}.scaled(spec.size)))};
      part.initializer.deviation = model.initial_deviation;
      part.replication = blueprint.plan.replicated();
      part.trainable = blueprint.tuning.trains(tensor);
      return parameters.add(std::move(part));
    };
    const int64_t of_all_layers = model.depth() * spec.size;
    const std::string projection = model.names.base + "per_layer_model_projection.weight";
    table_ = add_own_part(model.names.base + "embed_tokens_per_layer.weight",
                          {spec.rows, of_all_layers}, 1);
    projection_ = add_own_part(projection, {of_all_layers, hidden_size_}, 0);
    trains_projection_ = blueprint.tuning.trains(projection);
    const std::string prefix = model.names.of_layer(layer);
    gate_ = {
        blueprint, parameters,
        replicated_linear(blueprint, prefix + "per_layer_input_gate", hidden_size_, spec.size)};
    output_ = {
        blueprint, parameters,
        replicated_linear(blueprint, prefix + "per_layer_projection", spec.size, hidden_size_)};
  }

  at::Tensor operator()(const Tensors& weights, const SublayerInput& input,
                        const ForwardContext& context) const override {
    const at::Tensor looked_up =
        look_up_rows(context.kernels, table_.in(weights), context.batch.ids, {padding_id_});
    const at::Tensor projected =
        project({input.shared.embedded}, projection_.in(weights)) / std::sqrt(hidden_size_);
    const at::Tensor own =
        norm_(weights, projected, {}, context).out.add(looked_up, std::sqrt(spec_.size)) /
        std::numbers::sqrt2;
    const at::Tensor gated =
        activate(context.kernels, at::cat({gate_(weights, input.normalized, context), own}, 1),
                 spec_.activation, /*gated=*/true);
    return output_norm_(weights, output_(weights, {gated}, context), {}, context).out;
  }

  // It saves its input, the output norm's input, and four tensors of the embedding's size.
  Cost cost(const PlannedBatch& batch) const override {
    const int64_t flops = matmul_flops(spec_.size * hidden_size_, trains_projection_) +
                          gate_.flops_per_token() + output_.flops_per_token();
    const int64_t moved = batch.bytes_of(2 * hidden_size_ + 16 * spec_.size);
    Operations operations{
        {{batch.tokens, hidden_size_, spec_.size, trains_projection_}}, {}, {moved, 2 * moved, 8}};
    operations.add(gate_.operations(), batch.tokens).add(output_.operations(), batch.tokens);
    return {.saved_bytes = batch.bytes_of(2 * hidden_size_ + 4 * spec_.size),
            .scratch_bytes = batch.bytes_of(hidden_size_ + 2 * spec_.size),
            .flops = batch.tokens * flops,
            .operations = operations};
  }

 private:
  LayerEmbeddingSpec spec_;
  int64_t hidden_size_;
  int64_t padding_id_;
  ParameterList::Handle table_;
  ParameterList::Handle projection_;
  bool trains_projection_ = false;
  Norm norm_;
  Linear gate_;
  Linear output_;
  Norm output_norm_;
};

}  // namespace

std::unique_ptr<Sublayer> make_sublayer(const LayerEmbeddingSpec& spec, const SublayerSite& site) {
  return std::make_unique<LayerEmbedding>(spec, site.blueprint, site.parameters, site.layer);
}

}  // namespace zerotrain
