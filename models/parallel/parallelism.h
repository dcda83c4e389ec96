#pragma once

#include "comm/mesh.h"
#include "models/parallel/tensor_parallel_plan.h"

namespace zerotrain {

// Which part of a model a rank builds.
struct Parallelism {
  MeshPosition position;
  PartitionRules rules;
};

}  // namespace zerotrain
