#include "kernels/recurrent/recurrence.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/decoding/ops.h"
#include "kernels/recurrent/ops.h"
#include "kernels/recurrent/unfused.h"

namespace zerotrain {
namespace {

float* floats_of(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<float>() : nullptr;
}

// The fused kernels take heads of the published sizes. On a GPU they also need bf16.
bool fits_fused_kernels(const RecurrentHeads& heads, bool gpu, bool bf16) {
  if (gpu && !bf16) return false;
  if (heads.rule == RecurrentRule::kMamba) return heads.key_size == kMambaKey;
  return heads.key_size == kDeltaHead && heads.value_size == kDeltaHead;
}

// What the fused kernels of either rule keep from forward to backward.
class FusedRule {
 protected:
  FusedRule(const RecurrentHeads& heads, const RecurrentInputs& inputs)
      : heads_(heads),
        inputs_{inputs.qkv.contiguous(), inputs.log_decays.contiguous(),
                inputs.strengths.contiguous(), inputs.positions, inputs.skips},
        tokens_(inputs.qkv.size(0)),
        chunks_(ceil_div(tokens_, kChunkTokens)) {}

  at::Tensor of_chunks(int64_t size, std::optional<at::ScalarType> type = {}) const {
    return inputs_.qkv.new_empty({chunks_, heads_.value_heads, size},
                                 type.value_or(inputs_.qkv.scalar_type()));
  }
  at::Tensor new_states() const { return of_chunks(heads_.key_size * heads_.value_size); }
  at::Tensor new_rows() const { return inputs_.qkv.new_empty({tokens_, heads_.value_channels()}); }
  // Of the first three variables.
  Tensors new_gradients() const {
    const auto like = [](const at::Tensor& input) { return input.new_empty(input.sizes()); };
    return {like(inputs_.qkv), like(inputs_.log_decays), like(inputs_.strengths)};
  }

  // A thread reads its part of the state before it writes that part.
  template <class Op>
  Op operation(const at::Tensor& out, const at::Tensor& state) const {
    return {.tokens = tokens_,
            .chunks = chunks_,
            .key_heads = static_cast<int>(heads_.key_heads),
            .value_heads = static_cast<int>(heads_.value_heads),
            .positions = inputs_.positions.data_ptr<int64_t>(),
            .qkv = array_of(inputs_.qkv),
            .log_decays = floats_of(inputs_.log_decays),
            .out = array_of(out),
            .first_state = floats_of(state),
            .last_state = floats_of(state)};
  }

  const RecurrentInputs& inputs() const { return inputs_; }

 private:
  RecurrentHeads heads_;
  RecurrentInputs inputs_;
  int64_t tokens_;
  int64_t chunks_;
};

class FusedDeltaRule : FusedRule {
 public:
  FusedDeltaRule(const RecurrentHeads& heads, const RecurrentInputs& inputs, bool has_backward)
      : FusedRule(heads, inputs),
        factors_(of_chunks(kChunkTokens * sizeof(DeltaToken), at::kByte)),
        inverses_(of_chunks(int64_t{kChunkTokens} * kChunkTokens)),
        scores_(of_chunks(int64_t{kChunkTokens} * kChunkTokens)),
        states_(has_backward ? new_states() : at::Tensor()),
        written_(has_backward ? new_rows() : at::Tensor()) {}

  at::Tensor forward(const Kernels& kernels, const at::Tensor& state) const {
    at::Tensor out = new_rows();
    kernels.delta_rule(rule(out, state));
    return out;
  }

  Tensors backward(const Kernels& kernels, const at::Tensor& d_out) const {
    Tensors d = new_gradients();
    kernels.delta_rule_backward({rule(d_out.contiguous()), array_of(new_states()),
                                 array_of(new_rows()), array_of(d[0]), floats_of(d[1]),
                                 floats_of(d[2])});
    return d;
  }

 private:
  DeltaRule rule(const at::Tensor& out, const at::Tensor& state = {}) const {
    auto op = operation<DeltaRule>(out, state);
    op.strength_logits = floats_of(inputs().strengths);
    op.factors = static_cast<DeltaToken*>(factors_.data_ptr());
    op.inverses = array_of(inverses_);
    op.scores = array_of(scores_);
    op.states = array_of(states_);
    op.written = array_of(written_);
    return op;
  }

  at::Tensor factors_, inverses_, scores_, states_, written_;
};

class FusedMamba : FusedRule {
 public:
  FusedMamba(const RecurrentHeads& heads, const RecurrentInputs& inputs, bool /*has_backward*/)
      : FusedRule(heads, inputs) {}

  at::Tensor forward(const Kernels& kernels, const at::Tensor& state) const {
    at::Tensor out = new_rows();
    kernels.mamba_scan(scan(out, new_states(), state));
    return out;
  }

  Tensors backward(const Kernels& kernels, const at::Tensor& d_out) const {
    Tensors d = new_gradients();
    const at::Tensor d_skips = of_chunks(1, at::kFloat);
    kernels.mamba_scan_backward({scan(d_out.contiguous(), new_states()), array_of(new_states()),
                                 array_of(d[0]), floats_of(d[1]), floats_of(d[2]),
                                 floats_of(d_skips)});
    d.push_back(d_skips.sum(0).flatten());
    return d;
  }

 private:
  MambaScan scan(const at::Tensor& out, const at::Tensor& states,
                 const at::Tensor& state = {}) const {
    auto op = operation<MambaScan>(out, state);
    op.strengths = floats_of(inputs().strengths);
    op.skips = floats_of(inputs().skips);
    op.states = array_of(states);
    return op;
  }
};

template <class Rule>
at::Tensor run_fused(const Kernels& kernels, const RecurrentHeads& heads,
                     const RecurrentInputs& inputs, const at::Tensor& state) {
  const Tensors variables = inputs.variables();
  const bool has_backward = std::ranges::any_of(variables, wants_gradient);
  return record(variables, [&]() -> Recorded {
    const Rule rule(heads, inputs, has_backward);
    const at::Tensor out = rule.forward(kernels, state);
    return {{out}, [=](const Tensors& gradients) { return rule.backward(kernels, gradients[0]); }};
  })[0];
}

// The columns of a state are independent, so a value head of any size can be padded and run as
// several heads of the size that the kernels take.
RecurrentHeads as_heads_of_the_kernels(RecurrentHeads heads) {
  heads.value_heads *= ceil_div(heads.value_size, kMambaValue);
  heads.value_size = kMambaValue;
  return heads;
}

at::Tensor run_padded_mamba(const Kernels& kernels, const RecurrentHeads& heads,
                            const RecurrentInputs& inputs, const at::Tensor& state) {
  const int64_t parts = ceil_div(heads.value_size, kMambaValue);
  const auto padded = [&](const at::Tensor& values) {
    return at::constant_pad_nd(values, {0, parts * kMambaValue - heads.value_size});
  };
  const auto repeated = [&](const at::Tensor& of_heads) {
    return at::cat(Tensors(parts, of_heads.unsqueeze(-1)), -1).flatten(-2);
  };
  Tensors qkv = inputs.qkv.split_with_sizes({2 * heads.key_channels(), heads.value_channels()}, 1);
  qkv[1] = padded(qkv[1].unflatten(1, {heads.value_heads, -1})).flatten(1);
  const at::Tensor of_parts =
      state.defined() ? padded(state).unflatten(2, {parts, -1}).transpose(1, 2).contiguous()
                      : state;
  const at::Tensor out =
      run_fused<FusedMamba>(kernels, as_heads_of_the_kernels(heads),
                            {at::cat(qkv, 1), repeated(inputs.log_decays),
                             repeated(inputs.strengths), inputs.positions, repeated(inputs.skips)},
                            of_parts);
  if (state.defined())
    state.copy_(of_parts.transpose(1, 2).flatten(2).slice(2, 0, heads.value_size));
  return out.unflatten(1, {heads.value_heads, -1}).slice(2, 0, heads.value_size).flatten(1);
}

}  // namespace

RecurrentInputs RecurrentInputs::of_tokens(int64_t first, int64_t count) const {
  const auto own = [=](const at::Tensor& rows) { return rows.narrow(0, first, count); };
  return {own(qkv), own(log_decays), own(strengths), own(positions), skips};
}

at::Tensor recur(const Kernels& kernels, const RecurrentHeads& heads, const RecurrentInputs& inputs,
                 const at::Tensor& state) {
  const bool is_delta = heads.rule == RecurrentRule::kDelta;
  const bool has_kernels = is_delta ? kernels.delta_rule != nullptr : kernels.mamba_scan != nullptr;
  const bool bf16 = inputs.qkv.scalar_type() == at::kBFloat16;
  if (!has_kernels || !fits_fused_kernels(heads, !inputs.qkv.is_cpu(), bf16))
    return recur_unfused(kernels, heads, inputs, state);
  if (is_delta) return run_fused<FusedDeltaRule>(kernels, heads, inputs, state);
  return heads.value_size == kMambaValue ? run_fused<FusedMamba>(kernels, heads, inputs, state)
                                         : run_padded_mamba(kernels, heads, inputs, state);
}

at::Tensor recur_once(const Kernels& kernels, const RecurrentHeads& heads,
                      const RecurrentInputs& inputs, const at::Tensor& states,
                      const at::Tensor& slots) {
  at::Tensor out = inputs.qkv.new_empty({slots.size(0), heads.value_channels()});
  kernels.recurrent_step(
      {slots.size(0), heads.key_heads, heads.value_heads, heads.key_size, heads.value_size,
       array_of(inputs.qkv.contiguous()), floats_of(inputs.log_decays.contiguous()),
       floats_of(inputs.strengths.contiguous()), slots.data_ptr<int64_t>(), states.size(0),
       array_of(states), array_of(out), floats_of(inputs.skips)});
  return out;
}

RecurrenceMemory recurrence_memory(const RecurrentHeads& heads, const PlannedBatch& batch) {
  if (!fits_fused_kernels(heads, batch.gpu, batch.bf16))
    return unfused_recurrence_memory(heads, batch.tokens, batch.gpu);
  const auto bytes_of_states = [&](const RecurrentHeads& run) {
    return ceil_div(batch.tokens, kChunkTokens) * run.value_channels() * run.key_size *
           batch.element_bytes;
  };
  if (heads.rule == RecurrentRule::kMamba) {
    const RecurrentHeads run = as_heads_of_the_kernels(heads);
    if (heads.value_size == kMambaValue) return {.workspace = 2 * bytes_of_states(run)};
    // It keeps the padded input in place of the given one.
    const int64_t padding = batch.bytes_of(run.value_channels() - heads.value_channels());
    return {.saved = padding + 2 * batch.tokens * run.value_heads * int64_t{sizeof(float)},
            .workspace = 2 * (bytes_of_states(run) + padding)};
  }
  // Backward has a gradient for each state and for each row that was written.
  const int64_t states_and_rows = bytes_of_states(heads) + batch.bytes_of(heads.value_channels());
  const int64_t of_a_token = 2 * kChunkTokens * batch.element_bytes + int64_t{sizeof(DeltaToken)};
  return {.saved = states_and_rows +
                   round_up(batch.tokens, kChunkTokens) * heads.value_heads * of_a_token,
          .workspace = states_and_rows};
}

}  // namespace zerotrain
