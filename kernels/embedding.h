#pragma once

#include "core/aten.h"

namespace zerotrain {

// The rows `ids` of `table`. Backward touches only those rows of the table's gradient sink, and
// sums a repeated id's gradients in fp32. The row `padding_id` gets no gradient.
at::Tensor look_up_rows(const at::Tensor& table, const at::Tensor& ids, int64_t padding_id = -1);

}  // namespace zerotrain
