// Merging an adapter into its base.
#pragma once

#include "checkpoint/pretrained/stored_model.h"

namespace zerotrain {

// Returns the base's weights with the adapter merged in, for slices of unsharded tensors. If the
// adapter was trained on an NF4 base, the base's weights have their NF4 values. The source reads
// from `model`, which must have both weights and an adapter.
SliceSource merged_weights(const StoredModel& model);

// Stochastic rounding keeps an adapter's change on average, so the base's type nearly always
// serves. Where too few weights would move to keep the change, this sets the changed tensors to
// fp32.
void choose_merged_precision(ModelDescription& merged, const StoredModel& model, Log& log);

}  // namespace zerotrain
