#pragma once

#include <cstdint>
#include <string_view>

namespace zerotrain {

// Random numbers that are a function of a key and an index, with no state. Whoever asks for
// element 12 of a tensor gets the same value, however the tensor is divided among ranks.
// The mixing function is SplitMix64's.
class KeyedRandom {
 public:
  explicit KeyedRandom(uint64_t seed) : key_(mix(seed)) {}

  KeyedRandom with(uint64_t number) const { return KeyedRandom(bits(number)); }
  KeyedRandom with(std::string_view name) const {
    KeyedRandom keyed = with(name.size());
    for (const char letter : name) keyed = keyed.with(static_cast<unsigned char>(letter));
    return keyed;
  }

  uint64_t bits(uint64_t index) const { return mix(key_ + (index + 1) * 0x9E3779B97F4A7C15ULL); }

  // A uniform number in [0, 1).
  double uniform(uint64_t index) const { return static_cast<double>(bits(index) >> 11) * 0x1p-53; }

 private:
  static uint64_t mix(uint64_t value) {
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9ULL;
    value = (value ^ (value >> 27)) * 0x94D049BB133111EBULL;
    return value ^ (value >> 31);
  }

  uint64_t key_;
};

}  // namespace zerotrain
