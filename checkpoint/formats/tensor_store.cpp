#include "checkpoint/formats/tensor_store.h"

#include <span>

#include "core/error.h"
#include "zero/rounding.h"

namespace zerotrain {
namespace {

// Conversions go through this many elements at a time, which stay in cache.
constexpr int64_t kBounceElements = int64_t{1} << 18;

Range span_of(const Slice& slice) {
  return {slice.box.position(slice.range.begin), slice.box.position(slice.range.end - 1) + 1};
}

// The part of `slice` that the run covers. `slice` must be the run's first slice.
Slice part_in(const Slice& slice, const SharedRun& run) {
  return slice.subslice({run.in_first, run.in_first + run.length});
}

// Calls visit(runs, length) for each chunk of runs that are consecutive in the file and fit the
// bounce buffer together. The stored slice must be each run's second slice.
template <class Visit>
void for_each_chunk_of_runs(const std::vector<SharedRun>& runs, const Visit& visit) {
  std::vector<SharedRun> chunk;
  int64_t length = 0;
  for (SharedRun rest : runs) {
    while (rest.length > 0) {
      if (length == kBounceElements ||
          (length > 0 && chunk.front().in_second + length != rest.in_second)) {
        visit(chunk, std::exchange(length, 0));
        chunk.clear();
      }
      const int64_t taken = std::min(rest.length, kBounceElements - length);
      chunk.push_back({rest.in_first, rest.in_second, taken});
      length += taken;
      rest = {rest.in_first + taken, rest.in_second + taken, rest.length - taken};
    }
  }
  if (length > 0) visit(chunk, length);
}

}  // namespace

void StoredSlice::read(Range elements, void* target) const {
  if (expand) return expand(elements, target);
  file->read_at(offset + elements.begin * size_of(dtype), target, elements.size() * size_of(dtype));
}

TensorStore::TensorStore(std::vector<StoredSlice> slices) {
  for (StoredSlice& stored : slices) {
    if (stored.slice.size() == 0) continue;
    const Range span = span_of(stored.slice);
    std::vector<Entry>& entries = tensors_[stored.slice.tensor];
    entries.push_back({std::move(stored), span, 0});
  }
  for (auto& [name, entries] : tensors_) {
    std::ranges::sort(entries, {}, [](const Entry& entry) { return entry.span.begin; });
    int64_t reach = 0;
    for (Entry& entry : entries) entry.reach = reach = std::max(reach, entry.span.end);
  }
}

const StoredSlice* TensorStore::find(const std::string& tensor) const {
  const auto found = tensors_.find(tensor);
  return found == tensors_.end() ? nullptr : &found->second.front().stored;
}

void TensorStore::replace(StoredSlice whole) {
  tensors_.erase(whole.slice.tensor);
  fill_in_from(TensorStore({std::move(whole)}));
}

void TensorStore::alias(const std::string& tensor, const std::string& other_name) {
  for (Entry& entry : tensors_[other_name] = tensors_.at(tensor))
    entry.stored.slice.tensor = other_name;
}

template <class Visit>
void TensorStore::for_each_overlap(const Slice& slice, const Visit& visit) const {
  if (slice.size() == 0) return;
  int64_t covered = 0;
  if (const StoredSlice* any = find(slice.tensor);
      any != nullptr && any->slice.shape == slice.shape) {
    const std::vector<Entry>& entries = tensors_.at(slice.tensor);
    const Range span = span_of(slice);
    for (auto entry = std::ranges::upper_bound(entries, span.begin, {}, &Entry::reach);
         entry != entries.end() && entry->span.begin < span.end; ++entry) {
      for_each_chunk_of_runs(overlap(slice, entry->stored.slice),
                             [&](std::span<const SharedRun> runs, int64_t length) {
                               visit(entry->stored, runs, length);
                               covered += length;
                             });
    }
  }
  if (covered != slice.size()) {
    throw InputError("the files hold {} of the {} elements wanted of the tensor {} {}", covered,
                     slice.size(), slice.tensor, describe(slice.shape));
  }
}

void TensorStore::read(const Slice& slice, DType dtype, void* target) const {
  const auto place = [&](const SharedRun& run) {
    return static_cast<std::byte*>(target) + run.in_first * size_of(dtype);
  };
  std::vector<std::byte> bounce;
  for_each_overlap(slice, [&](const StoredSlice& stored, std::span<const SharedRun> runs,
                              int64_t length) {
    const int64_t element = size_of(stored.dtype);
    const Range elements = Range{0, length}.shifted(runs[0].in_second);
    if (runs.size() == 1 && stored.dtype == dtype) return stored.read(elements, place(runs[0]));
    bounce.resize(length * element);
    stored.read(elements, bounce.data());
    for (const SharedRun& run : runs) {
      convert_weights(part_in(slice, run), &bounce[(run.in_second - runs[0].in_second) * element],
                      stored.dtype, place(run), dtype);
    }
  });
}

void TensorStore::write(const Slice& slice, DType dtype, const void* source) const {
  std::vector<std::byte> bounce;
  for_each_overlap(slice, [&](const StoredSlice& stored, std::span<const SharedRun> runs,
                              int64_t length) {
    const int64_t element = size_of(stored.dtype);
    bounce.resize(length * element);
    for (const SharedRun& run : runs) {
      convert_weights(part_in(slice, run),
                      static_cast<const std::byte*>(source) + run.in_first * size_of(dtype), dtype,
                      &bounce[(run.in_second - runs[0].in_second) * element], stored.dtype);
    }
    stored.file->write_at(stored.offset + runs[0].in_second * element, bounce.data(),
                          length * element);
  });
}

}  // namespace zerotrain
