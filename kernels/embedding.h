#pragma once

#include "device/aten.h"

namespace zerotrain {

struct Kernels;

struct LookUp {
  int64_t padding_id = -1;  // a row that gets no gradient
  bool may_miss = false;    // ids outside the table give zeros
};

// The rows `ids` of `table`. Backward touches only those rows of the table's gradient buffer, and
// sums a repeated id's gradients in fp32.
at::Tensor look_up_rows(const Kernels& kernels, const at::Tensor& table, const at::Tensor& ids,
                        LookUp options = {});

}  // namespace zerotrain
