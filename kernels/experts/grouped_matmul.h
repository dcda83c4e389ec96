// The grouped matmul on CUTLASS, whose group sizes stay on the GPU. This header needs no LibTorch.
#pragma once

#include "kernels/ops.h"

namespace zerotrain {

// The grouped matmuls load 16 bytes at a time, so their widths are multiples of this.
constexpr int64_t kGroupedAlignment = 8;

enum class GroupedForm : uint8_t {
  kOutIn,           // out [rows, columns] = left right^T, with right [experts, columns, width]
  kInOut,           // out [rows, columns] = left right, with right [experts, width, columns]
  kWeightGradient,  // out [experts, width, columns] = left^T right, with right [rows, columns]
};

struct GroupedTerm {
  int64_t width = 0;  // 0 if the term is absent
  Array left;         // [rows, width]
  Array right;
};

// One matmul for each expert, on that expert's rows. All arrays are bf16 or all are fp16, and they
// start on 16-byte boundaries. The weight gradient of an expert with no rows is zero.
struct GroupedMatmul {
  GroupedForm form = GroupedForm::kOutIn;
  int64_t experts = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  const int32_t* ends = nullptr;  // where each expert's rows end
  GroupedTerm term;
  GroupedTerm low_rank;  // an adapter's term, summed with the first; a weight gradient has none
  Array out;
  bool adds = false;  // to what `out` holds
};

// Whether this build has the kernel, which needs compute capability 8.0 or higher.
bool has_cutlass();
void cutlass_grouped_matmul(const GroupedMatmul& op);

}  // namespace zerotrain
