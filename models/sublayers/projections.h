// Helpers for declaring a sublayer's projections. Tensor parallelism gives each rank some of the
// heads or intermediate channels: the input projections are column-parallel, and the output
// projection is row-parallel.
#pragma once

#include "models/linear.h"

namespace zerotrain {

// Whether the plan makes a sublayer tensor-parallel. Its input modules and its output module are
// decided together.
bool decide_tensor_parallel(TensorParallelPlan& plan, const std::string& prefix,
                            const std::vector<std::string>& inputs, const std::string& output);

// One dimension of a projection: its full size, and this rank's range of it.
struct Part {
  int64_t size;
  Range local;
  Replication replication;
};

// One projection for each of `parts`. They are separate modules, or lie side by side in one.
std::vector<Projection> projections_of(const std::string& prefix,
                                       const std::vector<std::string>& modules,
                                       const std::vector<Part>& parts);

Linear::Spec from_residual(const Architecture& model, std::vector<Projection> projections,
                           bool bias, bool tensor_parallel);
Linear::Spec to_residual(const Architecture& model, const std::string& module, const Part& inputs,
                         bool bias, bool tensor_parallel);
// The spec of a linear module that every rank holds in full.
Linear::Spec replicated_linear(const Blueprint& blueprint, const std::string& module,
                               int64_t inputs, int64_t outputs, bool bias = false);

// A parameter made of these `ranges` of a tensor's first dimension. It is for tensors that do not
// belong to a linear module.
Parameter rows_of_tensor(const Blueprint& blueprint, const std::string& tensor, const Shape& shape,
                         const std::vector<Range>& ranges, const Replication& replication,
                         Initializer initializer);

// How many values a projection saves for backward for each token, given an input that is cheap to
// recompute.
int64_t values_saved_by(const Linear& linear, int64_t input_size, const PlannedBatch& batch);

}  // namespace zerotrain
