// Chooses the checkpoint to resume from, and checks that it belongs to this run.
#pragma once

#include "checkpoint/pretrained/stored_model.h"
#include "checkpoint/saving/checkpoint.h"
#include "comm/job/job.h"
#include "runtime/output/run_options.h"
#include "zerotrain/observer.h"

namespace zerotrain {

// The first setting in which two config.json files describe different models.
std::optional<std::string> first_difference_of_configs(const Json& saved, const Json& current);

// The report of the lowest rank that has one; empty if no rank has. Collective.
std::string first_report(const std::string& own, Job& job);

// Returns the checkpoint at `path`, or the newest under it. Throws InputError if it is damaged.
// Collective.
Checkpoint verified_checkpoint(const Path& path, Job& job,
                               std::optional<StateKind> only = std::nullopt);

// `wanted` is "auto" or a path. All ranks share the work of checking every byte, and agree on the
// result. With "auto" a damaged checkpoint is passed over with a warning, and a folder with no
// checkpoint gives none.
std::optional<Checkpoint> choose_checkpoint(const std::string& wanted, const Path& checkpoints,
                                            Job& job, Log& log);

// Returns `config` with the checkpoint's settings, except those that the user gives again.
RunConfig resumed_config(RunConfig config, const Checkpoint& checkpoint, Log& log);

// Throws InputError unless the checkpoint was made from this model's config.json, trains the same
// tensors, and, if it holds only those, was made from these weights.
void check_same_model(const Checkpoint& checkpoint, const ModelDescription& description,
                      const StoredModel& model);

// Throws InputError unless the model is the base of the checkpoint's run, or another checkpoint
// trained from that base. In the second case `model` takes the base's name and fingerprint.
void adopt_base_of(const Checkpoint& checkpoint, StoredModel& model);

void check_same_optimizer(const Checkpoint& checkpoint, const OptimizerOptions& optimizer);

// Whether the run's samples, or their order, differ from the checkpoint's.
bool has_other_samples(const Checkpoint& checkpoint, const DataProgress& current);

// Returns the position in the data at which the run resumes. Throws InputError if the data or its
// order has changed, unless `changed_data` says what to do then.
DataPosition resumed_position(const Checkpoint& checkpoint, const DataProgress& current,
                              ChangedData changed_data, Log& log);

}  // namespace zerotrain
