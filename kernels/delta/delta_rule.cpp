#include "kernels/delta/delta_rule.h"

#include "core/slice.h"
#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/decoding/ops.h"
#include "kernels/delta/ops.h"
#include "kernels/delta/unfused_rule.h"

namespace zerotrain {
namespace {

float* floats_of(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<float>() : nullptr;
}

// The tensors of a DeltaRule that live from forward to backward.
class FusedRule {
 public:
  FusedRule(const DeltaHeads& heads, const DeltaInputs& inputs, bool has_backward)
      : heads_(heads),
        inputs_{inputs.qkv.contiguous(), inputs.log_decays.contiguous(),
                inputs.strength_logits.contiguous(), inputs.positions},
        tokens_(inputs.qkv.size(0)),
        chunks_(ceil_div(tokens_, kDeltaChunk)),
        factors_(of_chunks(kDeltaChunk * sizeof(DeltaToken), at::kByte)),
        inverses_(of_chunks(kDeltaChunk * kDeltaChunk)),
        scores_(of_chunks(kDeltaChunk * kDeltaChunk)),
        states_(has_backward ? new_states() : at::Tensor()),
        written_(has_backward ? new_rows() : at::Tensor()) {}

  at::Tensor forward(const Kernels& kernels, at::Tensor* state) const {
    at::Tensor out = new_rows();
    DeltaRule op = operation(out);
    if (state != nullptr) {
      op.first_state = floats_of(*state);
      // A thread reads its part of the state before it writes that part.
      if (!state->defined())
        *state = inputs_.log_decays.new_empty({heads_.value_heads, kDeltaHead, kDeltaHead});
      op.last_state = floats_of(*state);
    }
    kernels.delta_rule(op);
    return out;
  }

  Tensors backward(const Kernels& kernels, const at::Tensor& d_out) const {
    const auto like = [](const at::Tensor& input) { return input.new_empty(input.sizes()); };
    Tensors d = {like(inputs_.qkv), like(inputs_.log_decays), like(inputs_.strength_logits)};
    kernels.delta_rule_backward({operation(d_out.contiguous()), array_of(new_states()),
                                 array_of(new_rows()), array_of(d[0]), floats_of(d[1]),
                                 floats_of(d[2])});
    return d;
  }

 private:
  at::Tensor of_chunks(int64_t size, std::optional<at::ScalarType> type = {}) const {
    return inputs_.qkv.new_empty({chunks_, heads_.value_heads, size},
                                 type.value_or(inputs_.qkv.scalar_type()));
  }
  at::Tensor new_states() const { return of_chunks(kDeltaHead * kDeltaHead); }
  at::Tensor new_rows() const { return inputs_.qkv.new_empty({tokens_, heads_.value_channels()}); }

  DeltaRule operation(const at::Tensor& out) const {
    return {.tokens = tokens_,
            .chunks = chunks_,
            .key_heads = static_cast<int>(heads_.key_heads),
            .value_heads = static_cast<int>(heads_.value_heads),
            .positions = inputs_.positions.data_ptr<int64_t>(),
            .qkv = array_of(inputs_.qkv),
            .log_decays = floats_of(inputs_.log_decays),
            .strength_logits = floats_of(inputs_.strength_logits),
            .out = array_of(out),
            .factors = static_cast<DeltaToken*>(factors_.data_ptr()),
            .inverses = array_of(inverses_),
            .scores = array_of(scores_),
            .states = array_of(states_),
            .written = array_of(written_)};
  }

  DeltaHeads heads_;
  DeltaInputs inputs_;
  int64_t tokens_;
  int64_t chunks_;
  at::Tensor factors_, inverses_, scores_, states_, written_;
};

}  // namespace

bool fits_fused_delta_rule(const DeltaHeads& heads, bool gpu, bool bf16) {
  return heads.key_size == kDeltaHead && heads.value_size == kDeltaHead && (bf16 || !gpu);
}

at::Tensor delta_rule(const Kernels& kernels, const DeltaHeads& heads, const DeltaInputs& inputs,
                      at::Tensor* state) {
  const bool bf16 = inputs.qkv.scalar_type() == at::kBFloat16;
  if (kernels.delta_rule == nullptr || !fits_fused_delta_rule(heads, !inputs.qkv.is_cpu(), bf16))
    return unfused_delta_rule(kernels, heads, inputs, state);
  const Tensors variables = {inputs.qkv, inputs.log_decays, inputs.strength_logits};
  const bool has_backward = std::ranges::any_of(variables, wants_gradient);
  return record(variables, [&]() -> Recorded {
    const FusedRule rule(heads, inputs, has_backward);
    const at::Tensor out = rule.forward(kernels, state);
    return {{out}, [=](const Tensors& gradients) { return rule.backward(kernels, gradients[0]); }};
  })[0];
}

at::Tensor delta_rule_step(const Kernels& kernels, const DeltaHeads& heads,
                           const DeltaInputs& inputs, const at::Tensor& states,
                           const at::Tensor& slots) {
  at::Tensor out = inputs.qkv.new_empty({slots.size(0), heads.value_channels()});
  kernels.delta_step({slots.size(0), heads.key_heads, heads.value_heads, heads.key_size,
                      heads.value_size, array_of(inputs.qkv.contiguous()),
                      floats_of(inputs.log_decays.contiguous()),
                      floats_of(inputs.strength_logits.contiguous()), slots.data_ptr<int64_t>(),
                      states.size(0), array_of(states), array_of(out)});
  return out;
}

DeltaMemory delta_rule_memory(const DeltaHeads& heads, const PlannedBatch& batch) {
  if (!fits_fused_delta_rule(heads, batch.gpu, batch.bf16))
    return unfused_delta_rule_memory(heads, batch.tokens, batch.gpu);
  const int64_t chunks = ceil_div(batch.tokens, kDeltaChunk) * heads.value_heads;
  // Backward has a gradient for each state and for each row that was written.
  const int64_t states_and_rows = chunks * kDeltaHead * kDeltaHead * batch.element_bytes +
                                  batch.bytes_of(heads.value_channels());
  const int64_t of_a_token = 2 * kDeltaChunk * batch.element_bytes + int64_t{sizeof(DeltaToken)};
  return {.saved = states_and_rows + chunks * kDeltaChunk * of_a_token,
          .workspace = states_and_rows};
}

}  // namespace zerotrain
