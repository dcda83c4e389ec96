#include "kernels/attention/heads.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "core/error.h"
#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/autograd.h"

namespace zerotrain {
namespace {

// Enough slices of all the heads to fill a GPU, but few enough that summing them is cheap.
constexpr int64_t kAmpleHeadSlices = 8192;

// What forward and backward share.
struct Preparation {
  HeadPreparation operation() const {
    const bool rotates = rope.defined();
    return {.tokens = shape[0],
            .heads = heads,
            .kv_heads = (shape[1] - heads) / 2,
            .head_size = shape[2],
            .frequencies = rotates ? rope.size(2) : 0,
            .cosines = rotates ? array_of(rope[0]) : Array{},
            .sines = rotates ? array_of(rope[1]) : Array{},
            .query_weight = array_of(weights[0]),
            .key_weight = array_of(weights[1]),
            .epsilon = static_cast<float>(epsilon),
            .x = array_of(x)};
  }

  Shape shape;
  int64_t heads;
  at::Tensor rope;
  double epsilon;
  at::Tensor x;
  Tensors weights = Tensors(2);
  Tensors gradient_buffers = Tensors(2);
};

at::Tensor with_contiguous_tokens(const at::Tensor& heads) {
  return heads[0].is_contiguous() ? heads : heads.contiguous();
}

SpacedHeads spaced(const at::Tensor& heads) { return {array_of(heads[0]), heads.stride(0)}; }

at::Tensor backward(const Kernels& kernels, const Preparation& preparation, Tensors gradients) {
  std::ranges::transform(gradients, gradients.begin(), with_contiguous_tokens);
  const HeadPreparation op = preparation.operation();
  const int64_t slice_tokens =
      op.query_weight.data == nullptr
          ? 1
          : std::max<int64_t>(8, ceil_div(op.tokens * preparation.shape[1], kAmpleHeadSlices));
  const int64_t slices = ceil_div(op.tokens, slice_tokens);
  const SlicedSum d_query_weight(preparation.gradient_buffers[0], slices * op.heads);
  const SlicedSum d_key_weight(preparation.gradient_buffers[1], slices * op.kv_heads);
  at::Tensor d_x = gradients[0].new_empty(preparation.shape);
  kernels.heads_backward({op, spaced(gradients[0]), spaced(gradients[1]), spaced(gradients[2]),
                          array_of(d_x), slice_tokens, array_of(d_query_weight.slices()),
                          array_of(d_key_weight.slices())});
  d_query_weight.add_to_gradient_buffer(kernels);
  d_key_weight.add_to_gradient_buffer(kernels);
  return d_x;
}

}  // namespace

Heads Heads::of(const at::Tensor& qkv, int64_t heads) {
  const int64_t kv_heads = (qkv.size(1) - heads) / 2;
  return {qkv.detach(), qkv.split_with_sizes({heads, kv_heads, kv_heads}, 1)};
}

at::Tensor rope_table(const std::vector<float>& frequencies, double amplitude,
                      const at::Tensor& positions) {
  const at::Tensor inverse_frequencies =
      sent_to(positions.device(), at::tensor(at::ArrayRef<float>(frequencies)));
  const at::Tensor angles = positions.to(at::kFloat).outer(inverse_frequencies);
  return at::stack({angles.cos(), angles.sin()}).mul_(amplitude);
}

Heads prepare_heads(const Kernels& kernels, const at::Tensor& qkv, int64_t heads,
                    const HeadNorms& norms, const at::Tensor& rope) {
  if (qkv.numel() == 0) return Heads::of(qkv, heads);
  const bool normalizes = !norms.weights.empty();
  ZEROTRAIN_ASSERT(!normalizes || norms.settings.kind == NormKind::kRms);
  Preparation preparation{qkv.sizes().vec(), heads, rope, norms.settings.epsilon,
                          qkv.detach().contiguous()};
  Tensors inputs = {qkv};
  for (size_t i = 0; i < norms.weights.size(); ++i) {
    preparation.gradient_buffers[i] = gradient_buffer_of(inputs.emplace_back(norms.weights[i]));
    preparation.weights[i] = with_offset(norms.weights[i].detach(), norms.settings);
  }
  const at::Tensor out = normalizes ? qkv.new_empty(qkv.sizes()) : preparation.x;
  if (normalizes || rope.defined()) kernels.heads_forward({preparation.operation(), array_of(out)});
  if (!normalizes) preparation.x = at::Tensor();
  return {out, record(inputs, [&]() -> Recorded {
            Tensors parts = Heads::of(out, heads).parts;
            for (at::Tensor& part : parts) part = part.detach();
            return {parts, [=](const Tensors& gradients) -> Tensors {
                      return {backward(kernels, preparation, gradients)};
                    }};
          })};
}

}  // namespace zerotrain
