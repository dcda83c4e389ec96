#pragma once

#include <optional>
#include <string>

#include "core/dtype.h"
#include "kernels/kinds.h"
#include "zero/loss_scaler.h"

namespace zerotrain {

// What an engine needs, besides its tensors, to resume from a checkpoint.
struct EngineProgress {
  int64_t step = 0;
  int64_t updates = 0;  // the steps that were not skipped; the schedule and Adam count these
  LossScaler::State loss_scaler;
  std::string optimizer = "Adam";
  std::optional<DType> dtype;  // the compute dtype; not every checkpoint records it
  // A resumed run reuses `head_rows` and `attention`, so that it rounds the same way.
  std::optional<int64_t> head_rows;
  AttentionChoice attention = AttentionChoice::kFlash;
};

}  // namespace zerotrain
