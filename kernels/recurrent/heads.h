#pragma once

#include <cstdint>

namespace zerotrain {

// How a head's state takes in a token; see recurrence.h.
enum class RecurrentRule : uint8_t { kDelta, kMamba };

// Consecutive value heads share a key head, and its query. Mamba-2 calls a key head a group, its
// query and key C and B, and the key's size the state size.
struct RecurrentHeads {
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  RecurrentRule rule = RecurrentRule::kDelta;

  int64_t key_channels() const { return key_heads * key_size; }
  int64_t value_channels() const { return value_heads * value_size; }
  int64_t qkv_channels() const { return 2 * key_channels() + value_channels(); }
  int64_t state_bytes() const { return 4 * value_channels() * key_size; }
};

}  // namespace zerotrain
