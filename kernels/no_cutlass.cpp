// Stands in for cuda/grouped_matmul.cu in a build without CUTLASS.
#include "core/error.h"
#include "kernels/experts/grouped_matmul.h"

namespace zerotrain {

bool has_cutlass() { return false; }

void cutlass_grouped_matmul(const GroupedMatmul& /*op*/) { ZEROTRAIN_ASSERT(has_cutlass()); }

}  // namespace zerotrain
