// Plain values that describe which elements of a tensor a rank or a file holds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace zerotrain {

using Shape = std::vector<int64_t>;

int64_t element_count(const Shape& shape);

// The half-open range [begin, end).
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

// The elements `range` of a box of a named tensor. Whoever holds a slice stores them contiguously.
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

}  // namespace zerotrain
