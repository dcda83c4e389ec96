#include "zero/quantized_load.h"

#include <cstring>

namespace zerotrain {
namespace {

constexpr int64_t kChunkElements = int64_t{1} << 16;

// Quantizes and packs one rank's part of a bucket, in host memory.
class PartPacker {
 public:
  PartPacker(const Nf4Packing& packing, const SliceSource& source)
      : block_(packing.block), source_(source) {}

  void pack(const Bucket& bucket, const Buffer& words) {
    packed_codes_ = static_cast<uint8_t*>(words.tensor().data_ptr());
    packed_scales_ = words.tensor().data_ptr<float>() + bucket.own.size() / 8;
    std::memset(packed_codes_, 0, words.bytes());
    for (const LocalSlice& held : bucket.slices) {
      const Slice whole = Slice::whole(held.slice.tensor, held.slice.shape);
      for (const SharedRun& run : overlap(held.slice, whole)) {
        for (int64_t done = 0; done < run.length; done += kChunkElements) {
          const Range chunk{done, std::min(done + kChunkElements, run.length)};
          add(whole, chunk.shifted(run.in_second), held.in_part.begin + run.in_first + done);
        }
      }
    }
  }

 private:
  void add(const Slice& whole, Range elements, int64_t place) {
    const Range blocks{elements.begin / kNf4Block * kNf4Block,
                       std::min(round_up(elements.end, kNf4Block), whole.size())};
    source_(whole.subslice(blocks), DType::kFp32, values_.data());
    quantize_nf4(std::span(values_).first(blocks.size()), codes_.data(), scales_.data());

    const Range wanted = elements.shifted(-blocks.begin);
    for (int64_t i = 0; i < wanted.size(); i += block_)
      packed_scales_[(place + i) / block_] = scales_[(wanted.begin + i) / kNf4Block];
    uint8_t* const packed = packed_codes_;
    const uint8_t* const codes = codes_.data() + wanted.begin;
    int64_t i = 0;
    if (place % 2 == 1) packed[place / 2] |= codes[i++];
    for (uint8_t* pair = packed + (place + i) / 2; i + 1 < wanted.size(); i += 2)
      *pair++ = codes[i] << 4 | codes[i + 1];
    if (i < wanted.size()) packed[(place + i) / 2] |= codes[i] << 4;
  }

  int64_t block_;
  const SliceSource& source_;
  std::vector<float> values_ = std::vector<float>(kChunkElements + 2 * kNf4Block);
  std::vector<uint8_t> codes_ = std::vector<uint8_t>(values_.size());
  std::vector<float> scales_ = std::vector<float>(values_.size() / kNf4Block);
  uint8_t* packed_codes_ = nullptr;
  float* packed_scales_ = nullptr;
};

}  // namespace

void fill_quantized(const ParameterGroup& group, const FlatBuffer& stored,
                    const SliceSource& source, MemoryTracker& memory_tracker) {
  PartPacker packer(*group.packing, source);
  const Buffer staging = memory_tracker.allocate(
      {.count = stored.own(0).size(), .place = {Memory::kHost, /*pinned=*/false}});
  for (size_t b = 0; b < group.buckets.size(); ++b) {
    const Buffer words = staging.slice({0, stored.own(b).size()});
    packer.pack(group.buckets[b], words);
    memory_tracker.device().copy(stored.own(b), words);
    staging.wait();
  }
}

}  // namespace zerotrain
