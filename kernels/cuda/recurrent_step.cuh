// The CUDA kernel for one step of a recurrence, with a block for each head of each sequence.
#pragma once

#include "kernels/cuda/grid.cuh"
#include "kernels/decoding/ops.h"
#include "kernels/recurrent/ops.h"

namespace zerotrain::cuda {

// A thread has one column of the state. The result comes from the old state and from what is
// written, so the state is read twice, and the second time from the cache.
__global__ void __launch_bounds__(kThreads) recurrent_step_kernel(const RecurrentStep op) {
  const int64_t item = blockIdx.x;
  const int64_t sequence = item / op.value_heads;
  const int64_t head = item % op.value_heads;
  const int64_t key_channels = op.key_heads * op.key_size;
  const Array qkv = advance(op.qkv, sequence * (2 * key_channels + op.value_heads * op.value_size));
  const Array query = advance(qkv, head / (op.value_heads / op.key_heads) * op.key_size);
  const Array key = advance(query, key_channels);
  const auto dot = [&](Array a, Array b) {
    float sum = 0;
    for (int64_t k = threadIdx.x; k < op.key_size; k += kThreads)
      sum += load_one(a, k) * load_one(b, k);
    return block_sum(sum);
  };
  const bool is_delta = op.skips == nullptr;
  const float query_scale =
      !is_delta
          ? 1
          : rsqrtf((dot(query, query) + kDeltaLengthEpsilon) * static_cast<float>(op.key_size));
  const float key_scale = !is_delta ? 1 : rsqrtf(dot(key, key) + kDeltaLengthEpsilon);
  const float overlap = dot(query, key) * query_scale * key_scale;
  const float decay = expf(op.log_decays[item]);
  const float strength = is_delta ? 1 / (1 + expf(-op.strengths[item])) : op.strengths[item];
  const float skip = is_delta ? 0 : op.skips[head];

  float* state = static_cast<float*>(op.states.data) +
                 (op.slots[sequence] * op.value_heads + head) * op.key_size * op.value_size;
  for (int64_t i = threadIdx.x; i < op.value_size; i += kThreads) {
    float of_query = 0;
    float of_key = 0;
    for (int64_t k = 0; k < op.key_size; ++k) {
      of_query += load_one(query, k) * state[k * op.value_size + i];
      of_key += load_one(key, k) * state[k * op.value_size + i];
    }
    const float value = load_one(qkv, 2 * key_channels + head * op.value_size + i);
    const float written = strength * (is_delta ? value - decay * key_scale * of_key : value);
    store_one(op.out, item * op.value_size + i,
              decay * query_scale * of_query + overlap * written + skip * value);
    for (int64_t k = 0; k < op.key_size; ++k) {
      float& element = state[k * op.value_size + i];
      element = decay * element + load_one(key, k) * key_scale * written;
    }
  }
}

inline void recurrent_step(const RecurrentStep& op) {
  launch(recurrent_step_kernel, static_cast<unsigned>(op.sequences * op.value_heads), kThreads, op);
}

}  // namespace zerotrain::cuda
