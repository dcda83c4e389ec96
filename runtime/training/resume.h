// Choosing the checkpoint to go on from, and checking that it belongs to this run.
#pragma once

#include "checkpoint/pretrained/stored_model.h"
#include "checkpoint/saving/checkpoint.h"
#include "comm/job/job.h"
#include "runtime/output/run_options.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// The one at `path`, or the newest under it. Throws InputError if it is damaged. Collective.
Checkpoint verified_checkpoint(const Path& path, Job& job,
                               std::optional<StateKind> only = std::nullopt);

// `wanted` is "auto" or a path. All ranks share the work of checking every byte, and agree on the
// result. With "auto" a damaged checkpoint is passed over with a warning, and a folder with no
// checkpoint gives none.
std::optional<Checkpoint> choose_checkpoint(const std::string& wanted, const Path& checkpoints,
                                            Job& job, Log& log);

// With the checkpoint's settings, but for those that the user gives anew.
RunConfig resumed_config(RunConfig config, const Checkpoint& checkpoint, Log& log);

// Throws InputError unless the checkpoint was made from this model's config.json, trains the same
// tensors, and, if it holds only those, was made from these weights.
void check_same_model(const Checkpoint& checkpoint, const ModelDescription& description,
                      const StoredModel& model);

// Throws InputError unless the model is the base of the checkpoint's run, or another checkpoint
// from that base. It then goes by the base's name.
void adopt_base_of(const Checkpoint& checkpoint, StoredModel& model);

void check_same_optimizer(const Checkpoint& checkpoint, const OptimizerOptions& optimizer);

// Or the same in another order.
bool has_other_samples(const Checkpoint& checkpoint, const DataProgress& current);

// Where in the data to go on. Throws InputError if the data or its order has changed, unless
// `changed_data` says where.
DataPosition resumed_position(const Checkpoint& checkpoint, const DataProgress& current,
                              ChangedData changed_data, Log& log);

}  // namespace zerotrain
