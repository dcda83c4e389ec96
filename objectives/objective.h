#pragma once

#include "data/dataset.h"
#include "engine/engine_core.h"
#include "objectives/objective_options.h"

namespace zerotrain {

class ReferenceScores;
class Teacher;

// What a model is trained to do on one dataset. The loss travels with each batch, so the engine and
// the blocks know nothing of objectives.
class Objective {
 public:
  virtual ~Objective() = default;

  // Builds the batch for which the model returns these samples' summed loss. `samples` are indices
  // into the dataset, and `sequences` are their sequences.
  virtual Batch batch_of(std::span<const int64_t> samples,
                         std::span<const Sequence> sequences) const = 0;

  // Null unless the batches lack something until their pass runs.
  virtual PassCompletion pass_completion() const { return nullptr; }

  // The count that divides the summed loss of some samples, such as their number of targets.
  virtual int64_t loss_denominator(const SampleSize& size) const = 0;
  // What the metric "samples" counts.
  virtual int64_t sample_count(const SampleSize& size) const = 0;

  // `step_metrics` and `evaluation_metrics` take the metric accumulators, summed over the ranks.
  virtual Metrics step_metrics(std::span<const double> accumulators,
                               const SampleSize& size) const = 0;
  virtual Metrics evaluation_metrics(std::span<const double> accumulators,
                                     const SampleSize& size) const = 0;

  // The reference model's scores, which are computed before the first step and saved with each
  // checkpoint. Null unless the objective takes a reference.
  virtual ReferenceScores* reference_scores() { return nullptr; }
};

// For an objective that takes no rewards. The dataset must outlive the result, and so must the
// teacher, if the objective takes one.
std::unique_ptr<Objective> make_objective(const ObjectiveOptions& options, const Dataset& dataset,
                                          Teacher* teacher);

}  // namespace zerotrain
