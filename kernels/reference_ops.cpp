// The reference implementation of each fused operation, in plain ATen. They define what the kernels
// must compute, and replace a kernel that fails its start-up check.
#include "kernels/decoding/reference_ops.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_unique.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/attention/reference_ops.h"
#include "kernels/experts/reference_ops.h"
#include "kernels/fp8/reference_ops.h"
#include "kernels/moment_codes.h"
#include "kernels/recurrent/reference_ops.h"
#include "kernels/scramble.h"
#include "kernels/weight_rounding.h"

namespace zerotrain {
namespace {

// A mask [rows, columns] that is true at each row's target.
at::Tensor target_mask(const int64_t* targets, int64_t rows, int64_t columns, Array beside) {
  const at::Tensor column_of_row = view_of(targets, at::kLong, {rows, 1}, beside);
  return column_of_row == at::arange(columns, column_of_row.options());
}

at::Tensor indices(int64_t count, Array beside) {
  return at::arange(count, view_of(beside, 0).options().dtype(at::kLong));
}

at::Tensor positions_of(const OptimizerUpdate& op) {
  const RoundingNoise& box = op.noise;
  const at::Tensor index = indices(op.count, op.master) + box.first;
  return box.offset + index.floor_divide(box.run) * box.stride + index.fmod(box.run);
}

at::Tensor noise_for(const OptimizerUpdate& op) { return scramble(positions_of(op), op.noise.key); }

at::Tensor noise_for_weights(const OptimizerUpdate& op, const at::Tensor& exact) {
  const at::Tensor upper = exact.view(at::kInt).to(at::kLong).bitwise_right_shift(16) & 0xFFFF;
  const at::Tensor key =
      upper * int64_t{kRoundingPeriod} + positions_of(op).fmod(int64_t{kRoundingPeriod});
  return (key * int64_t{kFibonacciFactor})
      .bitwise_right_shift(op.weights.dtype == DType::kBf16 ? kHashShiftBf16 : kHashShiftFp16);
}

// Stores `values` in the target. If the target is in 16 bits, they are first rounded in place by
// stochastic rounding.
void store_state(Array target, const at::Tensor& values, const std::function<at::Tensor()>& noise) {
  const auto add_noise_and_truncate = [&](const at::Tensor& exact, int below) {
    const at::Tensor bits = (exact.view(at::kInt) + (noise() & below).to(at::kInt)) & ~below;
    return at::where(exact.isnan(), exact, bits.view(at::kFloat));
  };
  if (target.dtype == DType::kBf16) values.copy_(add_noise_and_truncate(values, kBelowBf16));
  if (target.dtype == DType::kFp16) {
    const at::Tensor lift = values.sign() * values.abs().lt(kLeastNormalFp16) * kLeastNormalFp16;
    values.copy_(add_noise_and_truncate(values + lift, kBelowFp16) - lift);
  }
  view_of(target, values.sizes()).copy_(values);
}

// This works a span at a time, since it is given whole layers and its temporaries take many times
// their size.
void accumulate(const Accumulate& op) {
  constexpr int64_t kSpan = int64_t{1} << 20;
  for (int64_t first = 0; first < op.count; first += kSpan) {
    const at::Tensor sum = view_of(op.sum, op.count).slice(0, first, first + kSpan);
    const at::Tensor term = view_of(op.term, op.count).slice(0, first, first + kSpan);
    const at::Tensor exact = sum.to(at::kFloat) + term.to(at::kFloat);
    if (op.compensated) {
      term.copy_(exact - sum.copy_(exact));
    } else {
      store_state(array_of(sum), exact,
                  [&] { return scramble(indices(sum.numel(), op.sum) + first, op.key); });
    }
  }
}

void drop_elements(const DropElements& op) {
  const DropoutMask& mask = op.mask;
  const at::Tensor rows = scramble(view_of(mask.row_keys, at::kLong, {op.rows, 1}, op.x), mask.key);
  const at::Tensor kept =
      scramble(rows ^ (indices(op.columns, op.x) + mask.first)).ge(int64_t{mask.threshold});
  view_of(op.out, kept.sizes()).copy_(as_fp32(op.x, kept.sizes()) * kept * mask.scale);
}

void update_unpacked_state(const OptimizerUpdate& op) {
  const UpdateFactors& f = op.factors;
  const at::Tensor old = as_fp32(op.master, op.count);
  const at::Tensor g = f.gradient_scale * as_fp32(op.gradient, op.count) + f.coupled_decay * old;
  const at::Tensor old_m =
      is_present(op.first_moment) ? as_fp32(op.first_moment, op.count) : g.new_zeros({});
  const at::Tensor m = f.beta1 * old_m + f.gain1 * g;
  at::Tensor direction = f.beta2 * old_m + f.gain2 * g;
  if (f.kind == OptimizerKind::kLion) direction = direction.sign();
  if (f.kind == OptimizerKind::kAdam) {
    const at::Tensor v = f.beta2 * as_fp32(op.second_moment, op.count) + f.gain2 * g * g;
    direction = m / (v.sqrt() * f.inverse_sqrt_correction2 + f.epsilon);
    store_state(op.second_moment, v, [&] { return scramble(noise_for(op)); });
  }
  const at::Tensor updated = f.keep * old - f.step_size * direction;
  store_state(op.master, updated, [&] { return noise_for(op); });
  if (is_present(op.first_moment))
    store_state(op.first_moment, m, [&] { return noise_for(op).bitwise_right_shift(16); });
  if (is_present(op.weights))
    store_state(op.weights, updated, [&] { return noise_for_weights(op, updated); });
}

// An 8-bit moment, with its values in fp32 [blocks, kMomentBlock].
template <Moment Kind>
class ReferenceMoment {
  using Codec = MomentCodec<Kind>;
  static constexpr int kPower = Codec::kIsSigned ? 2 : 4;

 public:
  ReferenceMoment(Array words, int64_t count) {
    if (!is_present(words)) return;
    const at::Tensor blocks = view_of(words, {ceil_div(count, kMomentBlock), kWordsInAMomentBlock});
    codes_ = blocks.view(at::kByte).slice(1, 0, kMomentBlock);
    scales_ = blocks.slice(1, -1);
    const at::Tensor roots = (codes_.to(at::kFloat) - Codec::kZero) / Codec::kLevels;
    values_ = roots.sign() * roots.pow(kPower) * scales_;
  }

  Array values() const { return array_of(values_); }

  void encode(const at::Tensor& bits) const {
    if (!values_.defined()) return;
    scales_.copy_(values_.abs().amax(1, /*keepdim=*/true).clamp_min(kLeastMomentScale));
    const at::Tensor levels = values_.sign() * (values_.abs() / scales_).pow(1.0 / kPower);
    const at::Tensor noise = bits.bitwise_right_shift(Codec::kIsSigned ? 16 : 0)
                                 .fmod(int64_t{kMomentNoiseLevels})
                                 .view_as(values_);
    const at::Tensor codes =
        levels * Codec::kLevels + Codec::kZero + (noise + 0.5) / int64_t{kMomentNoiseLevels};
    codes_.copy_(codes.floor().maximum(values_.gt(0)));
  }

 private:
  at::Tensor codes_, scales_, values_;
};

void optimizer_update(const OptimizerUpdate& given) {
  if (!given.has_8bit_moments) return update_unpacked_state(given);
  const ReferenceMoment<Moment::kFirst> m(given.first_moment, given.count);
  const ReferenceMoment<Moment::kSecond> v(given.second_moment, given.count);
  OptimizerUpdate op = given;
  op.first_moment = m.values();
  op.second_moment = v.values();
  update_unpacked_state(op);
  op.count = round_up(op.count, kMomentBlock);
  const at::Tensor noise = noise_for(op);
  m.encode(noise);
  v.encode(noise);
}

void sum_squares(const SumSquares& op) {
  view_of(op.total, at::kDouble, {}, op.values)
      .add_(as_fp32(op.values, op.count).square().sum(at::kDouble));
}

void softmax_gradient(const SoftmaxGradient& op) {
  const at::Tensor logits = view_of(op.logits, {op.rows, op.columns});
  const at::Tensor log_sum_exps = view_of(op.log_sum_exps, at::kFloat, {op.rows, 1}, op.logits);
  const at::Tensor one_hot = target_mask(op.targets, op.rows, op.columns, op.logits).to(at::kFloat);
  const at::Tensor gradient = op.scale * ((logits.to(at::kFloat) - log_sum_exps).exp() - one_hot);
  if (op.row_scales != nullptr)
    gradient.mul_(view_of(op.row_scales, at::kFloat, {op.rows, 1}, op.logits));
  logits.copy_(gradient);
}

void log_sum_exp(const LogSumExp& op) {
  const at::Tensor logits = as_fp32(op.logits, {op.rows, op.columns});
  const at::Tensor is_target = target_mask(op.targets, op.rows, op.columns, op.logits);
  view_of(op.log_sum_exps, at::kFloat, op.rows, op.logits).copy_(logits.logsumexp(1));
  view_of(op.target_logits, at::kFloat, op.rows, op.logits)
      .copy_(at::where(is_target, logits, 0).sum(1));
  if (op.writes_gradient)
    softmax_gradient({op.rows, op.columns, op.logits, op.targets, op.log_sum_exps, op.scale});
}

void divergence(const Divergence& op) {
  const auto per_row = [&](const float* values) {
    return view_of(values, at::kFloat, {op.rows, 1}, op.student);
  };
  const auto rows_in = [&](Array array, int64_t stride) {
    return view_of(array, (op.rows - 1) * stride + op.columns)
        .as_strided({op.rows, op.columns}, {stride, 1});
  };
  const at::Tensor logits = rows_in(op.student, op.student_stride);
  const at::Tensor student = logits.to(at::kFloat) - per_row(op.student_log_sum_exps);
  const at::Tensor teacher =
      rows_in(op.teacher, op.teacher_stride) - per_row(op.teacher_log_sum_exps);
  const at::Tensor sums = per_row(op.sums);
  if (!op.sums_are_given) {
    const at::Tensor weights = op.reverse ? student.exp() : -teacher.exp();
    sums.copy_((weights * (student - teacher)).sum(1, /*keepdim=*/true));
  }
  if (!op.writes_gradient) return;
  logits.copy_(op.scale * (op.reverse ? student.exp() * (student - teacher - sums)
                                      : student.exp() - teacher.exp()));
}

// Rows normalised along the last dimension, before a norm's weight is applied.
struct StandardRows {
  StandardRows(at::Tensor x, bool centers, float epsilon) : centered(centers) {
    if (centered) x = x - x.mean(-1, /*keepdim=*/true);
    factor = (x.square().mean(-1, /*keepdim=*/true) + epsilon).rsqrt();
    unit = x * factor;
  }

  StandardRows(const Normalization& norm, Array rows)
      : StandardRows(as_fp32(rows, {norm.rows, norm.columns}), norm.centered, norm.epsilon) {}

  at::Tensor backward(const at::Tensor& d_unit) const {
    const at::Tensor d_x = d_unit - unit * (d_unit * unit).mean(-1, /*keepdim=*/true);
    return (centered ? d_x - d_unit.mean(-1, /*keepdim=*/true) : d_x) * factor;
  }

  bool centered;
  at::Tensor factor;
  at::Tensor unit;
};

// Sums each slice of `terms` along the first dimension.
void store_slices(Array slices, const at::Tensor& terms, int64_t slice_rows) {
  if (!is_present(slices)) return;
  const at::Tensor slice_of_row = indices(terms.size(0), slices).floor_divide(slice_rows);
  view_of(slices, {ceil_div(terms.size(0), slice_rows), terms.flatten(1).size(1)})
      .zero_()
      .index_add_(0, slice_of_row, terms.flatten(1));
}

void norm_forward(const NormForward& op) {
  const Normalization& norm = op.norm;
  const int64_t count = norm.rows * norm.columns;
  for (const Array& sum : {op.sum, op.sum_again}) {
    if (is_present(sum))
      view_of(sum, count).copy_(as_fp32(op.x, count) + as_fp32(op.addend, count));
  }
  at::Tensor out = StandardRows(norm, is_present(op.addend) ? op.sum : op.x).unit *
                   as_fp32(norm.weight, norm.columns);
  if (is_present(op.bias)) out += as_fp32(op.bias, norm.columns);
  view_of(op.out, out.sizes()).copy_(out);
}

void norm_backward(const NormBackward& op) {
  const StandardRows rows(op.norm, op.sum);
  const at::Tensor d_out = as_fp32(op.d_out, rows.unit.sizes());
  at::Tensor d_x = rows.backward(d_out * as_fp32(op.norm.weight, op.norm.columns));
  if (is_present(op.d_sum)) d_x += as_fp32(op.d_sum, d_x.sizes());
  view_of(op.d_x, d_x.sizes()).copy_(d_x);
  store_slices(op.d_weight_slices, d_out * rows.unit, op.slice_rows);
  store_slices(op.d_bias_slices, d_out, op.slice_rows);
}

void add_rows(const AddRows& op) {
  view_of(op.sum, op.columns).add_(as_fp32(op.terms, {op.rows, op.columns}).sum(0));
}

// The queries, the keys and the values.
Tensors parts_of(const HeadPreparation& op, Array all) {
  return view_of(all, {op.tokens, op.heads + 2 * op.kv_heads, op.head_size})
      .split_with_sizes({op.heads, op.kv_heads, op.kv_heads}, 1);
}

at::Tensor rotated(const HeadPreparation& op, const at::Tensor& heads, float direction) {
  if (op.frequencies == 0) return heads;
  const at::Tensor cos = as_fp32(op.cosines, {op.tokens, 1, op.frequencies});
  const at::Tensor sin = as_fp32(op.sines, {op.tokens, 1, op.frequencies}) * direction;
  const Tensors parts = heads.split_with_sizes(
      {op.frequencies, op.frequencies, op.head_size - 2 * op.frequencies}, 2);
  return at::cat({parts[0] * cos - parts[1] * sin, parts[1] * cos + parts[0] * sin, parts[2]}, 2);
}

void heads_forward(const HeadsForward& forward) {
  const HeadPreparation& op = forward.heads;
  const Tensors x = parts_of(op, op.x);
  const Tensors out = parts_of(op, forward.out);
  for (const auto& [i, weight] : {std::pair(0, op.query_weight), {1, op.key_weight}}) {
    at::Tensor heads = x[i].to(at::kFloat);
    if (is_present(weight))
      heads =
          StandardRows(heads, /*centers=*/false, op.epsilon).unit * as_fp32(weight, op.head_size);
    out[i].copy_(rotated(op, heads, 1));
  }
  if (is_present(op.query_weight)) out[2].copy_(x[2]);
}

void heads_backward(const HeadsBackward& backward) {
  const HeadPreparation& op = backward.heads;
  const Tensors d_x = parts_of(op, backward.d_x);
  const auto incoming = [&](const SpacedHeads& heads, const at::Tensor& like) {
    const int64_t reach = (op.tokens - 1) * heads.token_stride + like.size(1) * op.head_size;
    return view_of(heads.array, reach)
        .as_strided(like.sizes(), {heads.token_stride, op.head_size, 1})
        .to(at::kFloat);
  };
  const auto through = [&](int i, const SpacedHeads& heads, Array weight, Array slices) {
    const at::Tensor d_out = rotated(op, incoming(heads, d_x[i]), -1);
    if (!is_present(weight)) return d_x[i].copy_(d_out);
    const StandardRows rows(parts_of(op, op.x)[i].to(at::kFloat), /*centers=*/false, op.epsilon);
    store_slices(slices, d_out * rows.unit, backward.slice_tokens);
    return d_x[i].copy_(rows.backward(d_out * as_fp32(weight, op.head_size)));
  };
  through(0, backward.d_queries, op.query_weight, backward.d_query_weight_slices);
  through(1, backward.d_keys, op.key_weight, backward.d_key_weight_slices);
  d_x[2].copy_(incoming(backward.d_values, d_x[2]));
}

at::Tensor activated(const at::Tensor& x, Activation function) {
  if (function == Activation::kSilu) return at::silu(x);
  if (function == Activation::kRelu) return x.relu();
  if (function == Activation::kSquaredRelu) return x.relu() * x;
  if (function == Activation::kIdentity) return x;
  if (function == Activation::kClamped)
    return at::silu(x.clamp_max(kClampedLimit) * kClampedSlope) / kClampedSlope;
  return at::gelu(x, function == Activation::kGeluTanh ? "tanh" : "none");
}

at::Tensor through_activation(const at::Tensor& gradient, const at::Tensor& x,
                              Activation function) {
  if (function == Activation::kSilu) return at::silu_backward(gradient, x);
  if (function == Activation::kRelu) return at::where(x > 0, gradient, 0);
  if (function == Activation::kSquaredRelu) return gradient * x.relu() * 2;
  if (function == Activation::kIdentity) return gradient;
  if (function == Activation::kClamped)
    return at::silu_backward(gradient, x * kClampedSlope) * x.le(kClampedLimit);
  return at::gelu_backward(gradient, x, function == Activation::kGeluTanh ? "tanh" : "none");
}

at::Tensor factor_of(const at::Tensor& up, Activation function) {
  return function == Activation::kClamped ? up.clamp(-kClampedLimit, kClampedLimit) + 1 : up;
}

void activation_forward(const ActivationForward& op) {
  const Tensors x = as_fp32(op.x, {op.rows, op.gated ? 2 : 1, op.columns}).unbind(1);
  const at::Tensor out = activated(x[0], op.function);
  view_of(op.out, out.sizes()).copy_(op.gated ? out * factor_of(x[1], op.function) : out);
}

void activation_backward(const ActivationBackward& backward) {
  const ActivationForward& op = backward.forward;
  const Tensors x = as_fp32(op.x, {op.rows, op.gated ? 2 : 1, op.columns}).unbind(1);
  const Tensors d_x = view_of(backward.d_x, {op.rows, op.gated ? 2 : 1, op.columns}).unbind(1);
  const at::Tensor d_out = as_fp32(op.out, {op.rows, op.columns});
  d_x[0].copy_(through_activation(op.gated ? d_out * factor_of(x[1], op.function) : d_out, x[0],
                                  op.function));
  if (op.gated) d_x[1].copy_(d_out * activated(x[0], op.function));
  if (op.function == Activation::kClamped) d_x[1].masked_fill_(x[1].abs() > kClampedLimit, 0);
}

void embedding_backward(const EmbeddingBackward& op) {
  const at::Tensor ids = view_of(op.sorted_ids, at::kLong, op.tokens, op.d_out);
  const at::Tensor counts = ids.ge(0) & ids.lt(op.rows) & ids.ne(op.padding_id);
  const at::Tensor terms = as_fp32(op.d_out, {op.tokens, op.embedding_size})
                               .index_select(0, view_of(op.order, at::kLong, op.tokens, op.d_out));
  const at::Tensor table = view_of(op.d_table, {op.rows, op.embedding_size});
  const auto [rows, row_of_term] =
      at::_unique(ids.masked_select(counts), /*sorted=*/true, /*return_inverse=*/true);
  const at::Tensor sums =
      terms.new_zeros({rows.size(0), op.embedding_size})
          .index_add_(0, row_of_term, terms.index_select(0, counts.nonzero().flatten()));
  table.index_copy_(0, rows, (table.index_select(0, rows) + sums).to(table.scalar_type()));
}

void expand_nf4(const ExpandNf4& op) {
  const at::Tensor words = view_of(op.packed, {op.parts, op.part_words});
  const at::Tensor pairs = words.view(at::kByte).narrow(1, 0, op.part_size / 2).to(at::kLong);
  const at::Tensor codes = at::stack({pairs.bitwise_right_shift(4), pairs & 15}, 2).flatten(1);
  const at::Tensor levels = at::tensor(at::ArrayRef<float>(op.levels)).to(words.device());
  const at::Tensor scales =
      words.slice(1, op.part_size / 8).repeat_interleave(1 << op.block_bits, 1);
  view_of(op.out, codes.sizes()).copy_(levels.take(codes) * scales);
}

}  // namespace

Kernels reference_kernels() {
  Kernels kernels{.optimizer_update = optimizer_update,
                  .accumulate = accumulate,
                  .drop_elements = drop_elements,
                  .sum_squares = sum_squares,
                  .log_sum_exp = log_sum_exp,
                  .softmax_gradient = softmax_gradient,
                  .divergence = divergence,
                  .norm_forward = norm_forward,
                  .norm_backward = norm_backward,
                  .add_rows = add_rows,
                  .heads_forward = heads_forward,
                  .heads_backward = heads_backward,
                  .activation_forward = activation_forward,
                  .activation_backward = activation_backward,
                  .embedding_backward = embedding_backward,
                  .expand_nf4 = expand_nf4};
  add_reference_ops_for_fp8(kernels);
  add_reference_ops_for_attention(kernels);
  add_reference_ops_for_experts(kernels);
  add_recurrent_reference_ops(kernels);
  add_reference_ops_for_decoding(kernels);
  return kernels;
}

}  // namespace zerotrain
