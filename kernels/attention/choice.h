// Which of LibTorch's attention kernels a GPU runs.
#pragma once

#include "device/device.h"
#include "kernels/ops.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// The fastest kernel that this card should have for such heads, and that agrees with the CPU in
// forward, backward and generation. Each that is passed over is a warning, with the cause.
RaggedAttention choose_attention(const Device& gpu, DType dtype, int64_t head_size, bool drops,
                                 Log& log);

// What then computes these scores, as in "the flash kernel".
std::string describe_attention(RaggedAttention kernel, const AttentionScores& scores);

}  // namespace zerotrain
