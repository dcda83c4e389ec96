// Merging an adapter into its base.
#pragma once

#include "checkpoint/stored_model.h"

namespace zerotrain {

// The base's weights with the adapter in them, for slices of whole tensors. It reads from `model`,
// which must have both.
SliceSource merged_weights(const StoredModel& model);

// What an adapter adds may be less than the base's type can tell. Gives the tensors that it changes
// the smallest type that keeps the changes, by measuring what each type would round away.
void choose_merged_precision(ModelDescription& merged, const StoredModel& model, Log& log);

}  // namespace zerotrain
