// Merging an adapter into its base.
#pragma once

#include "checkpoint/pretrained/stored_model.h"

namespace zerotrain {

// The base's weights with the adapter in them, for slices of whole tensors. If it was trained on
// an NF4 base, those have their NF4 values. It reads from `model`, which must have both.
SliceSource merged_weights(const StoredModel& model);

// Stochastic rounding keeps what an adapter adds on average, so the base's type nearly always
// serves. Where too few weights would move for that, gives the changed tensors fp32.
void choose_merged_precision(ModelDescription& merged, const StoredModel& model, Log& log);

}  // namespace zerotrain
