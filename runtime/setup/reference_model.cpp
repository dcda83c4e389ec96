#include "runtime/setup/reference_model.h"

#include "core/checksum.h"
#include "runtime/setup/frozen_model.h"

namespace zerotrain {

ReferenceModel::ReferenceModel(const RunPlan& run, std::vector<Need> needs,
                               const Checkpoint* resumed, const EngineBuilder& builder, Path folder)
    : builder_(builder), folder_(std::move(folder)) {
  const Placement& trained = run.placement;
  if (!trained.objective.traits().takes_reference) return;
  needs_ = std::move(needs);
  shares_prefixes_ = trained.objective.shares_prefixes;
  std::optional<Placement> own;
  const RunConfig& config = trained.config;
  if (config.reference.given() && !config.is_inherited(config.reference))
    own = builder.place_frozen(trained);
  if (resumed != nullptr) fingerprint_ = resumed->manifest().data.reference;
  if (own || fingerprint_.empty()) fingerprint_ = fingerprint_of_weights(own ? *own : trained);
  precision_ =
      formatted("{} {}", name_of(trained.memory.zero.dtype), trained.memory.tuning.quantize);
  for (const Need& need : needs_) {
    if (resumed != nullptr &&
        std::ranges::count(resumed->manifest().files, file_name(need), &FileRecord::name) > 0)
      need.scores->restore(
          File::open_for_reading(resumed->folder() / file_name(need)).read_rest(INT64_MAX));
    if (!folder_.empty() && exists(standalone_file(need)))
      need.scores->restore(File::open_for_reading(standalone_file(need)).read_rest());
  }
  if (!lacks_scores() || (!own && resumed == nullptr)) return;

  if (!own) own = builder.place_frozen(trained);
  if (fingerprint_of_weights(*own) != fingerprint_) {
    throw InputError(
        "this run takes pairs that its reference has not scored yet, and {} is not that reference. "
        "Name it with --reference",
        config.reference.value_or(*config.model));
  }
  for (const Need& need : needs_) check_same_tokens(*own, trained, need.dataset());
  shares_prefixes_ &= own->objective.shares_prefixes;
  own_plan_ = builder.plan(std::move(*own), Work::on(needs_.front().dataset()));
}

std::string ReferenceModel::file_name(const Need& need) const {
  return formatted("reference-{}.bin",
                   Checksum().add(fingerprint_).add(need.dataset().fingerprint()).hex());
}

// A file outside a checkpoint has no record of the settings, so its name also covers the precision
// that the scores depend on.
Path ReferenceModel::standalone_file(const Need& need) const {
  return folder_ /
         formatted("reference-{}.bin", Checksum().add(file_name(need)).add(precision_).hex());
}

bool ReferenceModel::lacks_scores() const {
  return std::ranges::any_of(
      needs_, [](const Need& need) { return need.scores->lacks_some_for(need.steps); });
}

bool ReferenceModel::score_with_its_own_engine(const StopCheck& stops) {
  return !own_plan_ || score_with(*builder_.start(*own_plan_), stops);
}

bool ReferenceModel::score_with(EngineCore& engine, const StopCheck& stops) {
  if (!lacks_scores()) return true;
  builder_.log().note("scoring the pairs with the reference");
  builder_.job().enter("while the reference scored the pairs");
  return std::ranges::all_of(needs_, [&](const Need& need) {
    return need.scores->compute(engine, need.steps, shares_prefixes_, stops);
  });
}

bool ReferenceModel::save_scores() const {
  if (builder_.job().rank() != 0) return !needs_.empty();
  for (const Need& need : needs_) {
    const Path file = standalone_file(need);
    create_directories(folder_);
    write_file(staging_name(file), need.scores->bytes());
    publish(staging_name(file), file);
  }
  return !needs_.empty();
}

ModelFiles ReferenceModel::files() const {
  ModelFiles all;
  for (const Need& need : needs_) all[file_name(need)] = need.scores->bytes();
  return all;
}

}  // namespace zerotrain
