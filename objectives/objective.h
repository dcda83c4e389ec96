#pragma once

#include "data/dataset.h"
#include "objectives/objective_options.h"

namespace zerotrain {

class ReferenceScores;

// What a model is trained to do on one dataset. The loss travels with each batch, so the engine and
// the blocks know nothing of objectives.
class Objective {
 public:
  virtual ~Objective() = default;

  // For these samples of the dataset, which have these sequences, the model returns the summed
  // loss.
  virtual Batch batch_of(std::span<const int64_t> samples,
                         std::span<const Sequence> sequences) const = 0;

  // What the loss of some samples is a mean over, such as their targets.
  virtual int64_t loss_denominator(const SampleSize& size) const = 0;
  // What the metric "samples" counts.
  virtual int64_t sample_count(const SampleSize& size) const = 0;

  // These two read the metric accumulators' sums over the ranks.
  virtual Metrics step_metrics(std::span<const double> accumulators,
                               const SampleSize& size) const = 0;
  virtual Metrics evaluation_metrics(std::span<const double> accumulators,
                                     const SampleSize& size) const = 0;

  // The state that must be computed before the first step and saved with each checkpoint. Null
  // unless the objective takes a reference.
  virtual ReferenceScores* reference_scores() { return nullptr; }
};

// The objective refers to the dataset.
std::unique_ptr<Objective> make_objective(const ObjectiveOptions& options, const Dataset& dataset);

}  // namespace zerotrain
