// The tensors in a checkpoint that DeepSpeed wrote under ZeRO 1, 2 or 3, with or without AutoTP.
#pragma once

#include "checkpoint/formats/deepspeed_files.h"
#include "models/language_model.h"

namespace zerotrain {

// Where each tensor lies in the shards, under the name that it had in DeepSpeed's run.
class DeepSpeedTensors {
 public:
  // A tensor as one tensor-parallel rank has it. Its slices' ranges count within this shape.
  struct LocalTensor {
    Shape shape;
    std::vector<StoredSlice> slices;
  };
  using LocalTensors = std::map<std::string, LocalTensor>;

  // Finds the weights, and the moments that the optimizer keeps under `moment_keys`. Checks part
  // `part` of `parts` of them against their CRCs. Throws InputError for a missing or damaged shard.
  explicit DeepSpeedTensors(
      const DeepSpeedFiles& files, const std::vector<std::string>& moment_keys = {}, int part = 0,
      int parts = 1, const std::function<void()>& progress = [] {});

  // `architecture` gives the shape that a tensor's tensor-parallel parts make together.
  std::vector<StoredSlice> master_weights(const Architecture& architecture) const {
    return joined(trained_[0], architecture);
  }
  std::vector<StoredSlice> moment(size_t index, const Architecture& architecture) const {
    return joined(trained_.at(1 + index), architecture);
  }
  // The buffers, and the frozen parameters unless the run left them out.
  std::vector<StoredSlice> untrained(const Architecture& architecture) const {
    return joined(untrained_, architecture);
  }

 private:
  std::vector<StoredSlice> joined(const std::vector<LocalTensors>& ranks,
                                  const Architecture& architecture) const;

  Path folder_;
  // The master weights and then the moments, each by tensor-parallel rank.
  std::vector<std::vector<LocalTensors>> trained_;
  std::vector<LocalTensors> untrained_;
};

}  // namespace zerotrain
