// Which elements of a tensor somebody holds. Loading, saving and resharding all come down to
// `overlap`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace zerotrain {

using Shape = std::vector<int64_t>;

int64_t element_count(const Shape& shape);

// "[576, 1536]".
std::string describe(const Shape& shape);

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range shifted(int64_t by) const { return {begin + by, end + by}; }
  Range scaled(int64_t by) const { return {begin * by, end * by}; }
  Range intersect(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  bool operator==(const Range&) const = default;
};

// Part `index` of [0, total) cut into `parts` whose sizes differ by at most one, larger first.
constexpr Range even_share(int64_t total, int64_t parts, int64_t index) {
  const auto start = [&](int64_t i) { return total / parts * i + std::min(i, total % parts); };
  return {start(index), start(index + 1)};
}

// `count` runs of `run` consecutive elements of a row-major tensor, `stride` apart, from `offset`.
// Some rows of a matrix are one run, and some columns are a run for each row. The same columns of
// q, k and v in a fused matrix are a box too, with a third of the row as its stride.
struct Box {
  int64_t offset = 0;
  int64_t run = 0;
  int64_t stride = 0;
  int64_t count = 1;

  static Box whole(const Shape& shape);
  // The indices `range` of dimension `dim`.
  static Box along(const Shape& shape, size_t dim, Range range);

  int64_t size() const { return run * count; }
  // Where the box's element `index` lies in the tensor.
  int64_t position(int64_t index) const { return offset + index / run * stride + index % run; }
  // How many of the box's elements lie before `tensor_position`.
  int64_t count_before(int64_t tensor_position) const;
  bool operator==(const Box&) const = default;
};

// The elements `range` of a box of a named tensor. Its holder keeps them one after another.
struct Slice {
  std::string tensor;
  Shape shape;
  Box box;
  Range range;

  static Slice whole(std::string tensor, const Shape& shape);
  static Slice of_box(std::string tensor, Shape shape, Box box);

  int64_t size() const { return range.size(); }
  // The elements `part` of this slice, counted from its first.
  Slice subslice(Range part) const;
};

// Consecutive elements that two slices share, and where each slice keeps them.
struct SharedRun {
  int64_t in_first = 0;
  int64_t in_second = 0;
  int64_t length = 0;
};

// All that two slices of one tensor share, in increasing order, with neighbouring runs joined.
std::vector<SharedRun> overlap(const Slice& first, const Slice& second);

}  // namespace zerotrain
