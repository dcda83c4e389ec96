#include "models/feed_forward/layer_embedding.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include <cmath>
#include <numbers>

#include "core/text.h"
#include "kernels/activation.h"
#include "kernels/embedding.h"
#include "models/token_batch.h"

namespace zerotrain {

LayerEmbedding::LayerEmbedding(const LayerEmbeddingSpec& spec, const Blueprint& blueprint,
                               ParameterList& parameters, int64_t layer)
    : spec_(spec),
      outer_width_(blueprint.architecture.width),
      padding_id_(blueprint.architecture.padding_id),
      norm_(blueprint, parameters,
            {blueprint.architecture.names.base + "per_layer_projection_norm", spec.width,
             blueprint.plan.replicated()}),
      output_norm_(blueprint, parameters,
                   blueprint.architecture.names.of_layer(layer) + "post_per_layer_input_norm") {
  const Architecture& model = blueprint.architecture;
  const auto add_own_part = [&](const std::string& tensor, const Shape& shape, size_t dim) {
    blueprint.plan.splits({{{tensor}, Split::kNone}});
    Parameter part{formatted("{} of layer {}", tensor, layer), shape};
    part.shape[dim] = spec.width;
    part.pieces = {Slice::of_box(
        tensor, shape, Box::along(shape, dim, Range{layer, layer + 1}.scaled(spec.width)))};
    part.initializer.deviation = model.initial_deviation;
    part.replication = blueprint.plan.replicated();
    part.trainable = blueprint.tuning.trains(tensor);
    return parameters.add(std::move(part));
  };
  const int64_t of_all_layers = model.depth() * spec.width;
  table_ = add_own_part(table_of(model.names), {spec.rows, of_all_layers}, 1);
  projection_ = add_own_part(model.names.base + "per_layer_model_projection.weight",
                             {of_all_layers, outer_width_}, 0);
  const std::string prefix = model.names.of_layer(layer);
  gate_ = {blueprint, parameters,
           unsplit(blueprint, prefix + "per_layer_input_gate", outer_width_, spec.width)};
  output_ = {blueprint, parameters,
             unsplit(blueprint, prefix + "per_layer_projection", spec.width, outer_width_)};
}

at::Tensor LayerEmbedding::operator()(const Tensors& weights, const at::Tensor& hidden,
                                      const at::Tensor& embedded,
                                      const BlockContext& context) const {
  const at::Tensor looked_up = look_up_rows(context.kernels, table_.in(weights),
                                            context.batch.inputs[kTokenIds], {padding_id_});
  const at::Tensor projected =
      project({embedded}, projection_.in(weights)) / std::sqrt(outer_width_);
  const at::Tensor own =
      norm_(weights, projected, {}, context).out.add(looked_up, std::sqrt(spec_.width)) /
      std::numbers::sqrt2;
  const at::Tensor gated =
      activate(context.kernels, at::cat({gate_(weights, {hidden}, context), own}, 1),
               spec_.activation, /*gated=*/true);
  return output_norm_(weights, output_(weights, {gated}, context), {}, context).out;
}

}  // namespace zerotrain
