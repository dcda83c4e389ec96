// Compares a grouped matmul with its reference implementation, which is one matmul for each expert.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "device/aten.h"
#include "kernels/ops.h"

namespace zerotrain {

// The defaults are for start-up. Each size crosses a tile, and some experts have no rows.
struct GroupedTrial {
  std::vector<int64_t> counts = {0, 3, 0, 1, 261, 32, 0};  // of each expert's rows
  int64_t inputs = 136;
  int64_t outputs = 168;
};

// Runs every form of the matmul. Returns which of them is wrong, if one is.
std::optional<std::string> fault_in_grouped_matmul(GroupedKernel kernel, Kernels kernels,
                                                   at::Device device, DType dtype,
                                                   const GroupedTrial& trial = {});

}  // namespace zerotrain
