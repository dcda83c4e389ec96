// Helpers for declaring a sublayer's projections. Tensor parallelism gives each rank some of the
// heads or intermediate channels: the input projections are column-parallel, and the output
// projection is row-parallel.
#pragma once

#include "models/linear.h"

namespace zerotrain {

// Asks the plan about a sublayer's input modules and its output module together.
bool is_split(TensorParallelPlan& plan, const std::string& prefix,
              const std::vector<std::string>& inputs, const std::string& output);

// The `share` of each of several projections, which are separate modules or lie side by side in
// one.
struct Part {
  int64_t width;
  Range share;
  Replication replication;
};

std::vector<Projection> projections_of(const std::string& prefix,
                                       const std::vector<std::string>& modules,
                                       const std::vector<Part>& parts);

Linear::Spec from_residual(const Architecture& model, std::vector<Projection> projections,
                           bool bias, bool split);
Linear::Spec to_residual(const Architecture& model, const std::string& module, const Part& inputs,
                         bool bias, bool split);
// Of a module that every rank holds whole.
Linear::Spec unsplit(const Blueprint& blueprint, const std::string& module, int64_t inputs,
                     int64_t outputs, bool bias = false);

// Those `shares` of the first dimension of a tensor that is no linear module's.
Parameter rows_of_tensor(const Blueprint& blueprint, const std::string& tensor, const Shape& shape,
                         const std::vector<Range>& shares, const Replication& replication,
                         Initializer initializer);

// The features a token that a projection keeps for backward, given an input that is cheap to
// rebuild.
int64_t kept_by(const Linear& linear, int64_t input_width, const PlannedBatch& batch);

}  // namespace zerotrain
