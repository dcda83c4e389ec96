#include "zero/rounding.h"

#include "device/aten.h"
#include "kernels/kernels.h"
#include "kernels/weight_rounding.h"

namespace zerotrain {

RoundingNoise rounding_noise_of(const Slice& slice, uint32_t key) {
  const Box& box = slice.box;
  if (box.count == 1) return {.key = key, .first = box.offset + slice.range.begin};
  return {key, slice.range.begin, box.offset, box.run, box.stride};
}

void convert_weights(const Slice& slice, const void* source, DType source_dtype, void* target,
                     DType target_dtype) {
  if (size_of(target_dtype) > 2 || !is_coarser(target_dtype, source_dtype))
    return convert(source, source_dtype, target, target_dtype, slice.size());
  static const auto kUpdate = best_cpu_kernels().fused.optimizer_update;
  std::vector<float> exact(slice.size());
  convert(source, source_dtype, exact.data(), DType::kFp32, slice.size());
  kUpdate(
      rounding_of(slice.size(), {exact.data()}, {target, target_dtype}, rounding_noise_of(slice)));
}

}  // namespace zerotrain
