#include <ATen/TensorOperators.h>

#include "core/text.h"
#include "models/language_blocks.h"
#include "models/sublayers.h"

namespace zerotrain {
namespace {

class DecoderLayer final : public Block {
 public:
  DecoderLayer(const Blueprint& blueprint, const std::string& prefix, int64_t depth)
      : width_(blueprint.architecture.width),
        parallel_(blueprint.architecture.parallel_residual),
        rotary_(blueprint.architecture.slides(depth) && blueprint.architecture.rotary.size() > 1
                    ? &Residual::sliding_rotary
                    : &Residual::rotary),
        attention_norm_(blueprint, parameters_,
                        prefix + blueprint.architecture.names.attention_norm),
        mlp_norm_(optional_norm(blueprint, prefix, &ModuleNames::mlp_norm)),
        attention_output_norm_(
            optional_norm(blueprint, prefix, &ModuleNames::attention_output_norm)),
        mlp_output_norm_(optional_norm(blueprint, prefix, &ModuleNames::mlp_output_norm)),
        attention_(blueprint, parameters_, prefix, depth),
        mlp_(blueprint, parameters_, prefix) {}

  std::span<const Parameter> parameters() const override { return parameters_.all(); }

  Tensors forward(const Tensors& weights, const Tensors& inputs,
                  const BlockContext& context) const override {
    const auto normalized = [&](const std::optional<Norm>& norm, const at::Tensor& term) {
      return norm ? (*norm)(weights, term, {}, context).out : term;
    };
    Tensors* cache = context.batch.cache ? &(*context.batch.cache)[this] : nullptr;
    Residual residual = Residual::from(inputs);
    const Normalized first = attention_norm_(weights, residual.hidden, {}, context);
    at::Tensor attended =
        normalized(attention_output_norm_,
                   attention_(weights, attention_norm_.features_of(first, weights, context),
                              residual.*rotary_, cache, context));

    const Norm& norm = mlp_norm_ ? *mlp_norm_ : attention_norm_;
    const Normalized second =
        mlp_norm_ ? norm(weights, first.sum, parallel_ ? at::Tensor() : std::exchange(attended, {}),
                         context)
                  : first;
    residual.hidden =
        second.sum + normalized(mlp_output_norm_,
                                mlp_(weights, norm.features_of(second, weights, context), context));
    if (parallel_) residual.hidden = residual.hidden + attended;
    return residual.as_outputs();
  }

  ActivationBytes activation_bytes(const PlannedBatch& batch) const override {
    const int64_t per_feature = batch.tokens * batch.element_bytes;
    const int64_t norm_inputs =
        (parallel_ ? 0 : 1) + (attention_output_norm_ ? 1 : 0) + (mlp_output_norm_ ? 1 : 0);
    const int64_t kept = attention_.kept_features(width_, batch) + norm_inputs * width_ +
                         mlp_.kept_features(width_, batch);
    // The MLP has let go of what it kept before the attention's backward starts.
    const int64_t scratch = std::max(
        mlp_.backward_features(batch) * per_feature,
        attention_.backward_bytes(batch) - mlp_.kept_features(width_, batch) * per_feature);
    return {width_ * per_feature, kept * per_feature, 3 * width_ * per_feature + scratch};
  }

 private:
  std::optional<Norm> optional_norm(const Blueprint& blueprint, const std::string& prefix,
                                    std::string ModuleNames::* which) {
    const std::string& name = blueprint.architecture.names.*which;
    if (name.empty()) return std::nullopt;
    return Norm(blueprint, parameters_, prefix + name);
  }

  int64_t width_;
  bool parallel_;
  at::Tensor Residual::* rotary_;
  ParameterList parameters_;
  Norm attention_norm_;
  std::optional<Norm> mlp_norm_;
  std::optional<Norm> attention_output_norm_;
  std::optional<Norm> mlp_output_norm_;
  Attention attention_;
  Mlp mlp_;
};

}  // namespace

std::shared_ptr<Block> make_decoder_layer(const Blueprint& blueprint, int64_t index) {
  const std::string prefix = formatted("{}.{}.", blueprint.architecture.names.layers, index);
  return std::make_shared<DecoderLayer>(blueprint, prefix, index);
}

}  // namespace zerotrain
