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

struct EqualSequences {
  int64_t count = 0;
  int64_t length = 0;
};

// What a rank's attention has to do. The head size is 0 for a user's own blocks.
struct AttentionOptions {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t widest_head = 0;  // of any layer
  AttentionScores scores;   // with the narrowest window
  bool has_sinks = false;
  bool drops = false;
  std::optional<EqualSequences> equal;  // if that is what most tiles hold
  AttentionChoice choice = AttentionChoice::kFaster;
  bool forced = false;  // by the user
};

// What then computes it, as in "the flash kernel".
std::string describe_attention(RaggedAttention kernel, const AttentionOptions& attention);

// Why cuDNN cannot stand in for `ragged`, if that is known without trying it.
std::optional<std::string> outside_cudnns_range(const AttentionOptions& attention,
                                                RaggedAttention ragged);

struct CudnnTrial {
  std::optional<std::string> fault;
  double gain = 0;  // flash's time over its own, forward and back
};

// Against flash, at the run's own shape.
CudnnTrial try_cudnn(const AttentionOptions& attention, const Device& gpu, DType dtype);

}  // namespace zerotrain
