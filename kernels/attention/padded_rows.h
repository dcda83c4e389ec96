#pragma once

#include <ATen/ops/cat.h>

#include "device/aten.h"

namespace zerotrain {

// The `count` rows of `all` from `first` on. It is a view, unless it reaches past the last row and
// goes on with zeros.
inline at::Tensor padded_rows(const at::Tensor& all, int64_t first, int64_t count) {
  at::Tensor present = all.slice(0, first, first + count);
  if (present.size(0) == count) return present;
  return at::cat({present, all.new_zeros({count - present.size(0), all.size(1), all.size(2)})});
}

}  // namespace zerotrain
