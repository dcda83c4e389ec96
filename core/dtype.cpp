#include "core/dtype.h"

#include <array>

#include "core/text.h"

namespace zerotrain {

std::string_view name_of(DType dtype) {
  constexpr std::array kNames = {"fp32", "bf16", "fp16", "fp64"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string_view torch_name_of(DType dtype) {
  constexpr std::array kNames = {"float32", "bfloat16", "float16", "float64"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::optional<DType> parse_dtype(std::string_view name) {
  std::string word = lowercase(name);
  if (word.starts_with("torch.")) word.erase(0, word.find('.') + 1);
  if (word == "float") return DType::kFp32;
  if (word == "half") return DType::kFp16;
  for (const DType dtype : {DType::kFp32, DType::kBf16, DType::kFp16}) {
    if (word == name_of(dtype) || word == torch_name_of(dtype)) return dtype;
  }
  return std::nullopt;
}

}  // namespace zerotrain
