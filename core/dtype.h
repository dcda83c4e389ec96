// Element types. This header needs no LibTorch, so that kernels and file formats can share it.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace zerotrain {

enum class DType : uint8_t { kFp32, kBf16, kFp16, kFp64 };

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kFp64:
      return 8;
    case DType::kFp32:
      return 4;
    default:
      return 2;
  }
}

// Whether `dtype` has fewer significant bits than `other`.
constexpr bool is_coarser(DType dtype, DType other) {
  return size_of(dtype) < size_of(other) || (dtype == DType::kBf16 && other == DType::kFp16);
}

// "fp32", "bf16", "fp16" or "fp64".
std::string_view name_of(DType dtype);

// "float32", "bfloat16", "float16" or "float64", as in a model's config.json.
std::string_view torch_name_of(DType dtype);

// Parses a type that models train in, from its DeepSpeed or PyTorch name in any letter case.
std::optional<DType> parse_dtype(std::string_view name);

}  // namespace zerotrain
