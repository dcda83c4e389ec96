#include "core/slice.h"

#include <functional>
#include <numeric>

#include "core/text.h"

namespace zerotrain {

int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::string describe(const Shape& shape) { return formatted("[{}]", join(shape)); }

Box Box::whole(const Shape& shape) {
  const int64_t size = element_count(shape);
  return {.run = size, .stride = size};
}

Box Box::along(const Shape& shape, size_t dim, Range range) {
  if (range.size() == shape.at(dim)) return whole(shape);
  const auto split = shape.begin() + static_cast<ptrdiff_t>(dim);
  const int64_t inner = element_count({split + 1, shape.end()});
  return {.offset = range.begin * inner,
          .run = range.size() * inner,
          .stride = *split * inner,
          .count = element_count({shape.begin(), split})};
}

int64_t Box::count_before(int64_t tensor_position) const {
  const int64_t distance = tensor_position - offset;
  if (distance <= 0) return 0;
  return std::min(size(), distance / stride * run + std::min(distance % stride, run));
}

Slice Slice::whole(std::string tensor, const Shape& shape) {
  return of_box(std::move(tensor), shape, Box::whole(shape));
}

Slice Slice::of_box(std::string tensor, Shape shape, Box box) {
  return {std::move(tensor), std::move(shape), box, {0, box.size()}};
}

Slice Slice::subslice(Range part) const { return {tensor, shape, box, part.shifted(range.begin)}; }

std::vector<Range> ranges_of_length(int64_t total, int64_t length) {
  std::vector<Range> ranges;
  for (int64_t begin = 0; begin < total; begin += length)
    ranges.push_back({begin, std::min(begin + length, total)});
  return ranges;
}

std::vector<SharedRun> overlap(const Slice& first, const Slice& second) {
  std::vector<SharedRun> runs;
  int64_t i = first.range.begin;
  int64_t j = second.range.begin;
  while (i < first.range.end && j < second.range.end) {
    const int64_t first_position = first.box.position(i);
    const int64_t second_position = second.box.position(j);
    if (first_position < second_position) {
      i = first.box.count_before(second_position);
    } else if (second_position < first_position) {
      j = second.box.count_before(first_position);
    } else {
      const SharedRun run{
          i - first.range.begin, j - second.range.begin,
          std::min({first.box.run - i % first.box.run, second.box.run - j % second.box.run,
                    first.range.end - i, second.range.end - j})};
      if (!runs.empty() && runs.back().in_first + runs.back().length == run.in_first &&
          runs.back().in_second + runs.back().length == run.in_second) {
        runs.back().length += run.length;
      } else {
        runs.push_back(run);
      }
      i += run.length;
      j += run.length;
    }
  }
  return runs;
}

}  // namespace zerotrain
