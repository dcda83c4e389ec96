// Arithmetic on slices. Loading, saving and resharding all come down to `overlap`.
#pragma once

#include <functional>

#include "core/dtype.h"
#include "zerotrain/slice.h"

namespace zerotrain {

// Fills `target` with a slice's elements, converted to `dtype`.
using SliceSource = std::function<void(const Slice& slice, DType dtype, void* target)>;
// Takes a slice's elements, which `source` holds in `dtype`.
using SliceSink = std::function<void(const Slice& slice, DType dtype, const void* source)>;

// A shape as text, such as "[576, 1536]".
std::string describe(const Shape& shape);

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Part `index` of [0, total) divided into `parts` whose sizes differ by at most one, larger first.
constexpr Range even_share(int64_t total, int64_t parts, int64_t index) {
  const auto start = [&](int64_t i) { return total / parts * i + std::min(i, total % parts); };
  return {start(index), start(index + 1)};
}

// [0, total) divided into ranges of `length`, and a last one that may be shorter.
std::vector<Range> ranges_of_length(int64_t total, int64_t length);

// Consecutive elements that two slices share, and where each slice keeps them.
struct SharedRun {
  int64_t in_first = 0;
  int64_t in_second = 0;
  int64_t length = 0;
};

// The elements that two slices of one tensor share, in increasing order, with neighbouring runs
// joined.
std::vector<SharedRun> overlap(const Slice& first, const Slice& second);

}  // namespace zerotrain
