#include "kernels/head_loss.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/head_weight.h"
#include "kernels/matmul.h"

namespace zerotrain {
namespace {

// A sum in 16 bits takes this many terms with little harm.
constexpr int64_t kChunksInSixteenBits = 8;

// The logits of some rows, with the weight's padding, whose probability is zero.
struct Logits {
  at::Tensor values;
  at::Tensor tanh;  // the tanh of soft-capping, if there is any
};

// Runs a head on one chunk of rows after another, and sums the gradients of its weights.
class HeadPass {
 public:
  HeadPass(const Kernels& kernels, const Head& head, int64_t tokens, int64_t chunk_rows)
      : kernels_(kernels),
        head_(head),
        weight_(head.weight),
        weight_gradient_buffer_(gradient_buffer_of(head.weight)),
        bias_gradient_buffer_(gradient_buffer_of(head.bias)),
        compensated_(weight_gradient_buffer_.defined() &&
                     head_gradient_is_compensated(tokens, chunk_rows,
                                                  weight_gradient_buffer_.element_size())),
        d_weight_(compensated_ ? weight_gradient_buffer_.new_zeros(weight_gradient_buffer_.sizes())
                               : weight_gradient_buffer_),
        d_bias_(fp32_zeros_if_wanted(head.bias)),
        d_replacements_(fp32_zeros_if_wanted(head.replacements)) {}

  int64_t padding() const { return weight_.padding(); }

  // Another rank's target must not be taken for a column of padding.
  at::Tensor own(const at::Tensor& targets) const {
    return padding() > 0 ? targets.masked_fill(targets.ge(weight_.vocabulary()), -1) : targets;
  }

  Logits forward(const at::Tensor& hidden) const {
    Logits logits{weight_.logits(hidden, head_.bias)};
    if (head_.replacements.defined()) {
      const at::Tensor& ids = head_.replaced_ids;
      const at::Tensor bias = head_.bias.defined() ? head_.bias.index_select(0, ids) : head_.bias;
      logits.values.index_copy_(1, ids, at::linear(hidden, head_.replacements, bias));
    }
    if (head_.softcap > 0) {
      logits.tanh = logits.values.div(head_.softcap).tanh_();
      logits.values.copy_(logits.tanh).mul_(head_.softcap);
    }
    if (head_.temperature != 1) logits.values.div_(head_.temperature);
    if (padding() > 0) logits.values.slice(1, weight_.vocabulary()).fill_(-INFINITY);
    return logits;
  }

  LogitChunk chunk_of(const Logits& logits, const at::Tensor& own_targets, int64_t first_row,
                      std::optional<double> gradient_scale = std::nullopt) const {
    return {logits.values,  own_targets.narrow(0, first_row, logits.values.size(0)),
            gradient_scale, head_.gather_parts,
            first_row,      Range{0, weight_.vocabulary()}.shifted(head_.first_id)};
  }

  bool has_trained_weights() const {
    return d_weight_.defined() || d_bias_.defined() || d_replacements_.defined();
  }

  // The values of `logits` have become their gradient, and may be overwritten. `d_hidden` may be
  // undefined.
  void backward(const at::Tensor& hidden, const Logits& logits, const at::Tensor& d_hidden) {
    at::Tensor d_logits = logits.values;
    if (head_.temperature != 1) d_logits.div_(head_.temperature);
    if (logits.tanh.defined()) at::tanh_backward_out(d_logits, d_logits, logits.tanh);
    if (d_bias_.defined())
      d_bias_.add_(d_logits.sum(0, /*keepdim=*/false, at::kFloat).slice(0, 0, d_bias_.size(0)));
    at::Tensor d_replaced;
    if (head_.replacements.defined()) {
      d_replaced = d_logits.index_select(1, head_.replaced_ids);
      d_logits.index_fill_(1, head_.replaced_ids, 0);
    }
    if (d_hidden.defined()) {
      weight_.write_input_gradient(d_hidden, d_logits);
      if (d_replaced.defined()) add_matmul(d_hidden, d_replaced, head_.replacements);
    }
    if (d_replacements_.defined()) d_replacements_.add_(matmul_of(d_replaced.t(), hidden));
    if (d_weight_.defined()) weight_.add_weight_gradient(d_weight_, d_logits, hidden);
    if (++chunks_ % kChunksInSixteenBits == 0) flush_partial_sum();
  }

  // Completes the gradient buffers, and returns the replacements' gradient.
  at::Tensor finish() const {
    if (chunks_ % kChunksInSixteenBits != 0) flush_partial_sum();
    if (d_bias_.defined()) bias_gradient_buffer_.add_(d_bias_);
    return d_replacements_.defined() ? d_replacements_.to(head_.weight.scalar_type())
                                     : at::Tensor();
  }

 private:
  static at::Tensor fp32_zeros_if_wanted(const at::Tensor& weight) {
    return wants_gradient(weight) ? weight.new_zeros(weight.sizes(), at::kFloat) : at::Tensor();
  }

  // Adds the latest chunks' sum to the gradient buffer. What the buffer's rounding leaves out stays
  // in that sum, which so remains small.
  void flush_partial_sum() const {
    if (!compensated_) return;
    kernels_.accumulate({.count = d_weight_.numel(),
                         .sum = array_of(weight_gradient_buffer_),
                         .term = array_of(d_weight_),
                         .compensated = true});
  }

  const Kernels& kernels_;
  Head head_;
  HeadWeight weight_;
  at::Tensor weight_gradient_buffer_;
  at::Tensor bias_gradient_buffer_;
  bool compensated_;
  at::Tensor d_weight_;
  at::Tensor d_bias_;
  at::Tensor d_replacements_;
  int64_t chunks_ = 0;
};

// `work` is given a function that returns the chunk's rows of any tensor, defined or not, and the
// first of those rows.
template <class Work>
void for_each_chunk(int64_t rows, int64_t chunk_rows, const Work& work) {
  for (int64_t first = 0; first < rows; first += chunk_rows)
    work(
        [&](const at::Tensor& all) {
          return all.defined() ? all.slice(0, first, first + chunk_rows) : all;
        },
        first);
}

}  // namespace

int64_t head_chunk_rows(int64_t vocabulary, int64_t chosen) {
  return chosen > 0 ? chosen : std::max<int64_t>(512, (int64_t{1} << 24) / vocabulary);
}

bool head_gradient_is_compensated(int64_t tokens, int64_t chunk_rows, int64_t element_bytes) {
  return element_bytes == 2 && tokens > kChunksInSixteenBits * chunk_rows;
}

// Soft-capping and the temperature are left to autograd, in fp32.
at::Tensor head_logits(const Kernels& kernels, const at::Tensor& hidden, Head head) {
  const double softcap = std::exchange(head.softcap, 0);
  const double temperature = std::exchange(head.temperature, 1);
  const auto pass = std::make_shared<HeadPass>(kernels, head, hidden.size(0), hidden.size(0));
  const bool wants_d_hidden = wants_gradient(hidden);
  const auto backward = [=](const Tensors& d_logits) -> Tensors {
    if (!d_logits[0].defined()) return {};
    const at::Tensor d_hidden = wants_d_hidden ? at::empty_like(hidden) : at::Tensor();
    const at::Tensor padded = at::constant_pad_nd(d_logits[0], {0, pass->padding()});
    pass->backward(hidden, {padded.to(hidden.scalar_type())}, d_hidden);
    return {d_hidden, pass->finish()};
  };
  at::Tensor logits =
      record({hidden, head.replacements, head.weight, head.bias}, [&]() -> Recorded {
        const at::Tensor values = pass->forward(hidden).values;
        return {{values.slice(1, 0, head.weight.size(0)).to(at::kFloat).contiguous()}, backward};
      })[0];
  if (softcap > 0) logits = (logits / softcap).tanh() * softcap;
  return temperature != 1 ? logits / temperature : logits;
}

at::Tensor head_loss(const Kernels& kernels, const at::Tensor& hidden, const Head& head,
                     const at::Tensor& targets, const ChunkLoss& loss, double gradient_scale,
                     int64_t chunk_rows) {
  HeadPass pass(kernels, head, hidden.size(0), chunk_rows);
  const at::Tensor own_targets = pass.own(targets);
  const at::Tensor d_hidden = wants_gradient(hidden) ? at::empty_like(hidden) : at::Tensor();
  const bool training = pass.has_trained_weights() || d_hidden.defined();
  return record({hidden, head.replacements, head.weight, head.bias}, [&]() -> Recorded {
    const at::Tensor total = at::zeros({}, hidden.options().dtype(at::kFloat));
    for_each_chunk(hidden.size(0), chunk_rows, [&](const auto& chunk, int64_t first) {
      const Logits logits = pass.forward(chunk(hidden));
      total.add_(
          loss(kernels, pass.chunk_of(logits, own_targets, first,
                                      training ? std::optional(gradient_scale) : std::nullopt)));
      if (training) pass.backward(chunk(hidden), logits, chunk(d_hidden));
    });
    return {{total},
            [all = Tensors{d_hidden, pass.finish()}](const Tensors& /*seed*/) { return all; }};
  })[0];
}

at::Tensor target_log_probabilities(const Kernels& kernels, const at::Tensor& hidden,
                                    const Head& head, const at::Tensor& targets,
                                    int64_t chunk_rows) {
  const auto pass = std::make_shared<HeadPass>(kernels, head, hidden.size(0), chunk_rows);
  const at::Tensor own_targets = pass->own(targets);
  const bool wants_d_hidden = wants_gradient(hidden);
  return record({hidden, head.replacements, head.weight, head.bias}, [&]() -> Recorded {
    const at::Tensor log_sum_exps = hidden.new_empty({hidden.size(0)}, at::kFloat);
    const at::Tensor result = at::empty_like(log_sum_exps);
    for_each_chunk(hidden.size(0), chunk_rows, [&](const auto& chunk, int64_t first) {
      const RowSummary rows =
          summarise(kernels, pass->chunk_of(pass->forward(chunk(hidden)), own_targets, first));
      chunk(log_sum_exps).copy_(rows.log_sum_exps);
      chunk(result).copy_(rows.log_probabilities());
    });
    return {{result}, [=, &kernels](const Tensors& d_result) -> Tensors {
              if (!d_result[0].defined()) return {};
              const at::Tensor row_scales = d_result[0].contiguous();
              const at::Tensor d_hidden = wants_d_hidden ? at::empty_like(hidden) : at::Tensor();
              for_each_chunk(hidden.size(0), chunk_rows, [&](const auto& chunk, int64_t first) {
                const Logits logits = pass->forward(chunk(hidden));
                write_gradient(kernels, pass->chunk_of(logits, own_targets, first),
                               chunk(log_sum_exps), chunk(row_scales));
                pass->backward(chunk(hidden), logits, chunk(d_hidden));
              });
              return {d_hidden, pass->finish()};
            }};
  })[0];
}

}  // namespace zerotrain
