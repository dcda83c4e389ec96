// Which of LibTorch's attention kernels a GPU runs.
#pragma once

#include "device/device.h"
#include "kernels/ops.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// The fastest kernel that this GPU should support for such heads, and that agrees with the CPU in
// forward, backward and generation. Each kernel that is rejected logs a warning, with the cause.
RaggedAttention choose_attention(const Device& gpu, DType dtype, int64_t head_size, bool drops,
                                 Log& log);

struct EqualSequences {
  int64_t count = 0;
  int64_t length = 0;
};

// What a rank's attention has to do. The head size is 0 for a user's own blocks.
struct AttentionOptions {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t widest_head = 0;  // the largest head size of any layer
  AttentionScores scores;   // with the smallest sliding window of any layer
  bool has_sinks = false;
  bool drops = false;
  std::optional<EqualSequences> equal;  // set if most tiles hold sequences of one length
  AttentionChoice choice = AttentionChoice::kFaster;
  bool forced = false;  // whether the user forced the choice
};

// Names what computes such attention once `kernel` is chosen, as in "the flash kernel".
std::string describe_attention(RaggedAttention kernel, const AttentionOptions& attention);

// Why cuDNN cannot stand in for `ragged`, if that is known without trying it.
std::optional<std::string> outside_cudnns_range(const AttentionOptions& attention,
                                                RaggedAttention ragged);

struct CudnnTrial {
  std::optional<std::string> fault;
  double gain = 0;  // flash's time divided by cuDNN's, for forward and backward
};

// Checks and times cuDNN's attention against flash, at the run's own shape.
CudnnTrial try_cudnn(const AttentionOptions& attention, const Device& gpu, DType dtype);

}  // namespace zerotrain
