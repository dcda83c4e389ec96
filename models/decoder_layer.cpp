#include <ATen/TensorOperators.h>
#include <c10/core/GradMode.h>

#include "kernels/autograd.h"
#include "models/feed_forward/feed_forward.h"
#include "models/feed_forward/layer_embedding.h"
#include "models/mixers/mixer.h"
#include "models/token_batch.h"

namespace zerotrain {
namespace {

// The features of a token that the layers up to this one pass on, besides the hidden ones.
int64_t features_passed_on(const Architecture& model, int64_t layer) {
  int64_t features = model.layers[layer].embedding ? model.width : 0;
  for (const LayerSpec& earlier : std::span(model.layers).first(layer + 1)) {
    const auto* attention = std::get_if<AttentionSpec>(&earlier.mixer);
    if (attention != nullptr && attention->lends)
      features += 2 * attention->kv_heads * attention->head_size;
  }
  return features;
}

class DecoderLayer final : public Block {
 public:
  DecoderLayer(const Blueprint& blueprint, const LayerSpec& spec, int64_t layer)
      : width_(blueprint.architecture.width),
        passed_on_(features_passed_on(blueprint.architecture, layer)),
        parallel_(spec.parallel),
        balanced_experts_(spec.experts() != nullptr && blueprint.architecture.balancing_weight > 0
                              ? spec.experts()->count
                              : 0),
        mixer_norm_(norm_in_layer(blueprint, parameters_, layer, spec.mixer_norm).value()),
        feed_forward_norm_(norm_in_layer(blueprint, parameters_, layer, spec.feed_forward_norm)),
        mixer_output_norm_(norm_in_layer(blueprint, parameters_, layer, spec.mixer_output_norm)),
        feed_forward_output_norm_(
            norm_in_layer(blueprint, parameters_, layer, spec.feed_forward_output_norm)) {
    const std::string prefix = blueprint.architecture.names.of_layer(layer);
    std::visit([&](const auto& kind) { mixer_ = make_mixer(kind, blueprint, parameters_, prefix); },
               spec.mixer);
    std::visit(
        [&](const auto& kind) {
          feed_forward_ = make_feed_forward(kind, blueprint, parameters_, layer);
        },
        spec.feed_forward);
    if (spec.embedding) embedding_.emplace(*spec.embedding, blueprint, parameters_, layer);
    if (spec.output_scale.empty()) return;
    Parameter scale = Parameter::whole(prefix + spec.output_scale, {1}, {.mean = 1});
    scale.replication = blueprint.plan.replicated();
    scale.trainable = !blueprint.tuning.freezes_some();
    scale.constant = true;
    output_scale_ = parameters_.add(std::move(scale));
  }

  std::span<const Parameter> parameters() const override { return parameters_.all(); }

  Tensors forward(const Tensors& weights, const Tensors& inputs,
                  const BlockContext& context) const override {
    Tensors* cache = context.batch.cache ? &(*context.batch.cache)[this] : nullptr;
    Residual residual = Residual::from(inputs);
    const Normalized first = mixer_norm_(weights, residual.hidden, {}, context);
    at::Tensor mixed = (*mixer_)(weights, mixer_norm_.features_of(first, weights, context),
                                 residual, cache, context);
    at::Tensor* routing = balanced_experts_ > 0 && context.learns ? &residual.routing : nullptr;
    const int64_t tokens = mixed.size(0);
    at::Tensor& hidden = residual.hidden;
    hidden = context.recompute_block && tokens_in_a_piece(tokens) < tokens
                 ? finish_in_pieces(weights, first, mixed, context)
                 : finish(weights, first, std::move(mixed), routing, context);
    if (embedding_) hidden = hidden + (*embedding_)(weights, hidden, residual.embedded, context);
    if (output_scale_) hidden = hidden * output_scale_.in(weights).detach();
    return residual.as_outputs();
  }

  ActivationBytes activation_bytes(const PlannedBatch& batch) const override {
    const int64_t hidden = batch.bytes_of(width_);
    // What is passed on is counted as if it were copied, as it is on its way to the host.
    const int64_t output = hidden + (batch.recompute_block ? batch.bytes_of(passed_on_) : 0) +
                           2 * balanced_experts_ * batch.tokens * int64_t{sizeof(float)};
    const int64_t norm_inputs =
        (parallel_ ? 0 : 1) + (mixer_output_norm_ ? 1 : 0) + (feed_forward_output_norm_ ? 1 : 0);
    const SublayerBytes mixer = mixer_->bytes(batch);
    const int64_t kept =
        mixer.kept + (embedding_ ? batch.bytes_of(embedding_->kept_features()) : 0);
    PlannedBatch piece = batch;
    if (batch.recompute_block) piece.tokens = tokens_in_a_piece(batch.tokens);
    const SublayerBytes feed_forward = feed_forward_->bytes(piece);
    if (piece.tokens < batch.tokens) {
      const int64_t of_piece =
          piece.bytes_of((norm_inputs + 1) * width_) + feed_forward.kept + feed_forward.backward;
      return {output, kept + hidden, 3 * hidden + std::max(of_piece, mixer.backward - hidden)};
    }
    // The feed-forward has let go of what it kept before the mixer's backward starts.
    return {output, kept + norm_inputs * hidden + feed_forward.kept,
            3 * hidden + std::max(feed_forward.backward, mixer.backward - feed_forward.kept)};
  }

 private:
  // Under recomputation, the tokens that go through the feed-forward at once. With no more than 8
  // pieces, a 16-bit gradient comes to little harm. A piece has no way to pass its routing on.
  int64_t tokens_in_a_piece(int64_t tokens) const {
    return balanced_experts_ > 0 ? tokens
                                 : std::min(tokens, std::max<int64_t>(8192, ceil_div(tokens, 8)));
  }

  bool is_result_unread(const BlockContext& context) const {
    return context.running_again && !embedding_;
  }

  // From the mixer's result to the feed-forward's, token by token.
  at::Tensor finish(const Tensors& weights, const Normalized& first, at::Tensor mixed,
                    at::Tensor* routing, const BlockContext& context) const {
    mixed = normalized_if(mixer_output_norm_, weights, mixed, context);
    const Norm& norm = feed_forward_norm_ ? *feed_forward_norm_ : mixer_norm_;
    const bool in_place = feed_forward_norm_ && !parallel_ && !feed_forward_output_norm_ &&
                          feed_forward_->can_add_in_place();
    const Normalized second =
        feed_forward_norm_
            ? norm(weights, first.sum,
                   {parallel_ ? at::Tensor() : std::exchange(mixed, {}), in_place}, context)
            : first;
    const Onto onto = in_place ? Onto{second.sum, is_result_unread(context)} : Onto{};
    at::Tensor result = (*feed_forward_)(
        weights, {norm.features_of(second, weights, context), second.sum, onto, routing}, context);
    if (in_place) return result;
    result = second.sum + normalized_if(feed_forward_output_norm_, weights, result, context);
    return parallel_ ? result + mixed : result;
  }

  at::Tensor finish_in_pieces(const Tensors& weights, const Normalized& first,
                              const at::Tensor& mixed, const BlockContext& context) const {
    const auto finish_piece = [this, weights, &context](const Tensors& own, Range tokens) {
      const Batch piece = tokens_of(context.batch, tokens);
      const BlockContext of_piece{
          .batch = piece,
          .training = context.training,
          .kernels = context.kernels,
          .tensor_group = context.tensor_group,
          .dropout_key = context.dropout_key,
          .running_again = c10::GradMode::is_enabled(),
          .tallies = context.running_again ? at::Tensor() : context.tallies};
      return finish(weights, {own[2], own[0], own[0].detach()}, own[1], nullptr, of_piece);
    };
    return in_pieces(
        {first.sum, mixed, feed_forward_norm_ ? at::Tensor() : first.out},
        {finish_piece, weights, tokens_in_a_piece(mixed.size(0)), is_result_unread(context)});
  }

  int64_t width_;
  int64_t passed_on_;
  bool parallel_;
  int64_t balanced_experts_;  // 0 unless it adds to the routers' loss
  ParameterList parameters_;
  Norm mixer_norm_;
  std::optional<Norm> feed_forward_norm_;
  std::optional<Norm> mixer_output_norm_;
  std::optional<Norm> feed_forward_output_norm_;
  std::unique_ptr<Mixer> mixer_;
  std::unique_ptr<FeedForward> feed_forward_;
  std::optional<LayerEmbedding> embedding_;
  ParameterList::Handle output_scale_;
};

}  // namespace

std::shared_ptr<Block> make_decoder_layer(const Blueprint& blueprint, int64_t index) {
  return std::make_shared<DecoderLayer>(blueprint, blueprint.architecture.layers.at(index), index);
}

}  // namespace zerotrain
