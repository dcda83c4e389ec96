#pragma once

#include <optional>

#include "device/memory_tracker.h"

namespace zerotrain {

struct ZeroOptions {
  int stage = 0;
  int64_t bucket_size = 500'000'000;  // the most elements in one collective
  DType dtype = DType::kFp32;
  DType communication_dtype = DType::kFp32;
  // The gradient accumulation precision. A 16-bit sum uses stochastic rounding.
  std::optional<DType> accumulation_dtype;
  bool accumulates = true;  // a step may have several micro-batches
  bool training = true;     // otherwise there are no gradients and no optimizer

  DType master_dtype = DType::kFp32;
  DType moment_dtype = DType::kFp32;  // as a checkpoint has them
  bool has_8bit_moments = false;
  int moments = 2;  // how many the optimizer keeps for each element

  // Where a rank keeps its shards. Summed gradients go with the optimizer, which runs on the host
  // unless its state is on the device. Weights leave the device at stage 3 only.
  Place optimizer_place;
  Place weights_place;
  // A rank that holds all of a 4-bit base keeps this many of its groups on the host, at any stage:
  // the embedding first, then the head, then the layers.
  int frozen_groups_on_host = 0;

  // At stage 3, up to this many elements stay unsharded after their all-gather, until they change.
  int64_t live_parameters = 0;
  // State is sharded among this many data-parallel ranks, and replicated across such groups of
  // ranks. By default it is sharded among all.
  std::optional<int> shard_size;

  DType sum_dtype() const {
    return accumulation_dtype.value_or(accumulates ? DType::kFp32 : dtype);
  }
  // Stage 0 shards nothing, so groups of ranks would only all-reduce the full gradient twice.
  std::optional<int> shard_size_in_effect() const { return stage > 0 ? shard_size : std::nullopt; }
  bool offloads_optimizer() const { return training && optimizer_place.memory != Memory::kDevice; }
  bool offloads_weights() const { return stage == 3 && weights_place.memory != Memory::kDevice; }
};

}  // namespace zerotrain
