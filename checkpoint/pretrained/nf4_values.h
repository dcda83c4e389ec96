// Weights that train beside an NF4 base compensate for its rounding, so they must be used with the
// base's NF4 values.
#pragma once

#include <set>

#include "checkpoint/pretrained/model_description.h"
#include "zerotrain/block.h"

namespace zerotrain {

std::set<std::string> tensors_in_nf4(const Model& model);
std::set<std::string> tensors_in_nf4(const std::vector<ExportedTensor>& tensors);

// A store in which these tensors have the values that their NF4 codes stand for.
TensorStore with_nf4_values(const TensorStore& plain, const std::set<std::string>& tensors);

}  // namespace zerotrain
