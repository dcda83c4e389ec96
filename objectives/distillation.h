#pragma once

#include "objectives/sft.h"

namespace zerotrain {

// A frozen model whose logits are made for one chunk of rows at a time, so that they never exist
// for a whole pass. Its head therefore stays unsharded. The engine must outlive it.
class Teacher {
 public:
  // Only the first `shared_vocabulary` tokens count; later rows of either model are padding.
  // Collective.
  Teacher(EngineCore& engine, int64_t shared_vocabulary);

  int64_t shared_vocabulary() const { return shared_vocabulary_; }
  // Adds the last layer's output for each target to the pass's objective inputs. Collective.
  Pass with_hidden_states(const Pass& pass);
  // The fp32 logits of some of those rows. The tensor-parallel ranks call it together.
  at::Tensor logits_of(const at::Tensor& hidden, double temperature);

 private:
  EngineCore& engine_;
  HeldBlocks head_;
  int64_t shared_vocabulary_;
};

// The mean over the targets of the KL divergence between the teacher's and the model's
// distributions.
class Distillation final : public Sft {
 public:
  Distillation(const ObjectiveOptions& options, Teacher& teacher)
      : options_(options), teacher_(teacher) {}

  Batch batch_of(std::span<const int64_t> samples,
                 std::span<const Sequence> sequences) const override;
  PassCompletion pass_completion() const override {
    return std::bind_front(&Teacher::with_hidden_states, &teacher_);
  }

 private:
  ObjectiveOptions options_;
  Teacher& teacher_;
};

}  // namespace zerotrain
