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
  // The lengths of the sequences in a few typical tiles, and a bound on all lengths.
  std::vector<std::vector<int64_t>> tiles;
  int64_t longest = 0;
  AttentionChoice choice = AttentionChoice::kFaster;
  bool forced = false;  // whether the user forced the choice
};

// Names what computes such attention once `kernel` is chosen, as in "the flash kernel".
std::string describe_attention(RaggedAttention kernel, const AttentionOptions& attention);

// Why cuDNN cannot stand in for `ragged`, if that is known without trying it.
std::optional<std::string> outside_cudnns_range(const AttentionOptions& attention,
                                                RaggedAttention ragged);

// The sequences that cuDNN would take, if the attention is within its range.
CudnnLengths lengths_for_cudnn(const AttentionOptions& attention);

struct CudnnTrial {
  std::optional<std::string> fault;
  double gain = 0;  // flash's time divided by cuDNN's, for forward and backward
};

// Checks cuDNN's attention against flash on one of the run's own tiles. It also times them, if the
// choice is the faster one.
CudnnTrial try_cudnn(const AttentionOptions& attention, const Device& gpu, DType dtype);

// Checks cuDNN at each length that sequences may be padded to. That also builds all their plans.
std::optional<std::string> fault_of_padded_cudnn(const AttentionOptions& attention,
                                                 const Device& gpu, DType dtype);

}  // namespace zerotrain
