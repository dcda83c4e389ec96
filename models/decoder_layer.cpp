#include <ATen/TensorOperators.h>
#include <c10/core/GradMode.h>

#include "core/text.h"
#include "kernels/autograd.h"
#include "models/language_blocks.h"
#include "models/sublayers.h"
#include "models/token_batch.h"

namespace zerotrain {
namespace {

// Under recomputation, the tokens that go through the MLP at once. With no more than 8 pieces, a
// 16-bit gradient comes to little harm.
int64_t tokens_in_a_piece(int64_t tokens) {
  return std::min(tokens, std::max<int64_t>(8192, ceil_div(tokens, 8)));
}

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
    Tensors* cache = context.batch.cache ? &(*context.batch.cache)[this] : nullptr;
    Residual residual = Residual::from(inputs);
    const Normalized first = attention_norm_(weights, residual.hidden, {}, context);
    at::Tensor attended = attention_(weights, attention_norm_.features_of(first, weights, context),
                                     residual.*rotary_, cache, context);
    const int64_t tokens = attended.size(0);
    residual.hidden = context.recompute_block && tokens_in_a_piece(tokens) < tokens
                          ? finish_in_pieces(weights, first, attended, context)
                          : finish(weights, first, std::move(attended), context);
    return residual.as_outputs();
  }

  ActivationBytes activation_bytes(const PlannedBatch& batch) const override {
    const int64_t per_feature = batch.tokens * batch.element_bytes;
    const int64_t hidden = width_ * per_feature;
    const int64_t norm_inputs =
        (parallel_ ? 0 : 1) + (attention_output_norm_ ? 1 : 0) + (mlp_output_norm_ ? 1 : 0);
    const int64_t mlp_kept = mlp_.kept_features(width_, batch);
    const int64_t attention_kept = attention_.kept_features(width_, batch) * per_feature;
    if (const int64_t piece = tokens_in_a_piece(batch.tokens);
        batch.recompute_block && piece < batch.tokens) {
      const int64_t features =
          (norm_inputs + 1) * width_ + mlp_kept + mlp_.backward_features(batch);
      return {hidden, attention_kept + hidden,
              3 * hidden + std::max(features * piece * batch.element_bytes,
                                    attention_.backward_bytes(batch) - hidden)};
    }
    // The MLP has let go of what it kept before the attention's backward starts.
    const int64_t scratch = std::max(mlp_.backward_features(batch) * per_feature,
                                     attention_.backward_bytes(batch) - mlp_kept * per_feature);
    return {hidden, attention_kept + norm_inputs * hidden + mlp_kept * per_feature,
            3 * hidden + scratch};
  }

 private:
  // All that follows attention, which works token by token.
  at::Tensor finish(const Tensors& weights, const Normalized& first, at::Tensor attended,
                    const BlockContext& context) const {
    const auto normalized = [&](const std::optional<Norm>& norm, const at::Tensor& term) {
      return norm ? (*norm)(weights, term, {}, context).out : term;
    };
    attended = normalized(attention_output_norm_, attended);
    const Norm& norm = mlp_norm_ ? *mlp_norm_ : attention_norm_;
    const bool in_place = mlp_norm_ && !parallel_ && !mlp_output_norm_ && mlp_.can_add_in_place();
    const Normalized second =
        mlp_norm_
            ? norm(weights, first.sum,
                   {parallel_ ? at::Tensor() : std::exchange(attended, {}), in_place}, context)
            : first;
    const Features features = norm.features_of(second, weights, context);
    if (in_place) return mlp_(weights, features, context, {second.sum, context.running_again});
    const at::Tensor hidden =
        second.sum + normalized(mlp_output_norm_, mlp_(weights, features, context));
    return parallel_ ? hidden + attended : hidden;
  }

  at::Tensor finish_in_pieces(const Tensors& weights, const Normalized& first,
                              const at::Tensor& attended, const BlockContext& context) const {
    const auto finish_piece = [this, weights, &context](const Tensors& own, Range tokens) {
      const Batch piece = tokens_of(context.batch, tokens);
      const BlockContext of_piece{.batch = piece,
                                  .training = context.training,
                                  .kernels = context.kernels,
                                  .tensor_group = context.tensor_group,
                                  .dropout_key = context.dropout_key,
                                  .running_again = c10::GradMode::is_enabled()};
      return finish(weights, {own[2], own[0], own[0].detach()}, own[1], of_piece);
    };
    return in_pieces(
        {first.sum, attended, mlp_norm_ ? at::Tensor() : first.out},
        {finish_piece, weights, tokens_in_a_piece(attended.size(0)), context.running_again});
  }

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
