#include "core/slice.h"

#include <ATen/ops/arange.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace zerotrain {
namespace {

// A slice, and the positions of its elements as ATen's own slicing finds them.
struct Sample {
  Slice slice;
  std::vector<int64_t> positions;
};

class SliceTest : public testing::TestWithParam<int> {
 protected:
  int64_t below(int64_t bound) { return static_cast<int64_t>(random_() % bound); }

  Range range_within(int64_t size) {
    const int64_t begin = below(size);
    return {begin, begin + 1 + below(size - begin)};
  }

  // Half of the samples view the tensor with its dimensions reversed, as a fused weight's boxes use
  // another shape than the stored one.
  Sample sample_of(const Shape& shape) {
    const Shape view = below(2) == 0 ? shape : Shape(shape.rbegin(), shape.rend());
    const int64_t dim = below(std::ssize(view));
    const Range along = range_within(view[dim]);
    const at::Tensor box =
        at::arange(element_count(shape)).view(view).slice(dim, along.begin, along.end).flatten();
    const Range part = range_within(box.numel());
    const at::Tensor positions = box.slice(0, part.begin, part.end).contiguous();
    return {Slice::of_box("t", shape, Box::along(view, dim, along)).subslice(part),
            {positions.data_ptr<int64_t>(), positions.data_ptr<int64_t>() + positions.numel()}};
  }

 private:
  std::mt19937 random_{static_cast<unsigned>(GetParam())};
};

TEST_P(SliceTest, OverlapPairsExactlyTheSharedElements) {
  for (int trial = 0; trial < 500; ++trial) {
    Shape shape(1 + below(3));
    for (int64_t& size : shape) size = 1 + below(7);
    const Sample first = sample_of(shape);
    const Sample second = sample_of(shape);

    std::vector<int64_t> shared;
    std::ranges::set_intersection(first.positions, second.positions, std::back_inserter(shared));
    std::vector<int64_t> from_first;
    std::vector<int64_t> from_second;
    for (const SharedRun& run : overlap(first.slice, second.slice)) {
      for (int64_t i = 0; i < run.length; ++i) {
        from_first.push_back(first.positions.at(run.in_first + i));
        from_second.push_back(second.positions.at(run.in_second + i));
      }
    }
    ASSERT_EQ(from_first, shared);
    ASSERT_EQ(from_second, shared);
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, SliceTest, testing::Range(0, 4));

TEST(Slice, WhatIsConsecutiveInBothIsOneRunEvenPast32Bits) {
  const Shape shape = {1 << 20, 1 << 14};
  const Slice rows = Slice::of_box("t", shape, Box::along(shape, 0, {1 << 19, 1 << 20}));
  const std::vector<SharedRun> runs = overlap(rows, Slice::whole("t", shape));
  ASSERT_EQ(runs.size(), 1);
  EXPECT_EQ(runs[0].in_second, int64_t{1} << 33);
  EXPECT_EQ(runs[0].length, int64_t{1} << 33);
}

}  // namespace
}  // namespace zerotrain
