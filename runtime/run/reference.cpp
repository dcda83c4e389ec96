#include "runtime/run/reference.h"

#include "core/checksum.h"
#include "data/tokenizer/description.h"

namespace zerotrain {
namespace {

std::string fingerprint_of_weights(const Placement& placement) {
  const StoredModel& model = placement.stored;
  if (!model.adapter) return Checksum().add(model.base_fingerprint).hex();
  PretrainedWeights adapter{model.adapter->store};
  for (const TensorSpec& tensor : tensors_of(placement.model)) {
    if (adapter.store.find(tensor.name) != nullptr)
      adapter.tensors.push_back({tensor.name, tensor.shape});
  }
  return Checksum().add(model.base_fingerprint).add(fingerprint_of(adapter)).hex();
}

void check_same_tokens(const Placement& reference, const Placement& trained,
                       const Dataset& dataset) {
  const int64_t theirs = reference.stored.architecture.vocabulary;
  const int64_t ours = trained.stored.architecture.vocabulary;
  if (theirs != ours) {
    throw InputError(
        "the reference has a vocabulary of {} tokens, and the model one of {}. Give a --reference "
        "with the same tokenizer",
        theirs, ours);
  }
  if (!reference.stored.files.find(kTokenizerFile) || !trained.stored.files.find(kTokenizerFile))
    return;
  auto their_tokens = tokens_of(describe_tokenizer(reference.stored.files));
  const std::vector<bool> used = dataset.tokens_used(ours);
  for (const auto& [id, text] : tokens_of(describe_tokenizer(trained.stored.files))) {
    if (id < ours && used[id] && their_tokens[id] != text)
      throw InputError(
          "the data has the token {}, whose id {} means something else to the reference. Give a "
          "--reference with the same tokenizer",
          excerpt(text), id);
  }
}

}  // namespace

Reference::Reference(const RunPlan& run, std::vector<Need> needs, const Checkpoint* resumed,
                     const Assembly& assembly)
    : assembly_(assembly) {
  const Placement& trained = run.placement;
  if (!trained.preference || !trained.preference->needs_reference()) return;
  needs_ = std::move(needs);
  std::optional<Placement> own;
  if (trained.config.reference.given()) own = assembly.place_reference();
  if (resumed != nullptr) fingerprint_ = resumed->manifest().data.reference;
  if (own || fingerprint_.empty()) fingerprint_ = fingerprint_of_weights(own ? *own : trained);
  for (const Need& need : needs_) {
    if (resumed != nullptr &&
        std::ranges::count(resumed->manifest().files, file_name(need), &FileRecord::name) > 0)
      need.scoring->restore_reference(
          File::open_for_reading(resumed->folder() / file_name(need)).read_rest(INT64_MAX));
  }
  if (!lacks_scores() || (!own && resumed == nullptr)) return;

  if (!own) own = assembly.place_reference();
  if (fingerprint_of_weights(*own) != fingerprint_) {
    throw InputError(
        "this run takes pairs that its reference has not scored yet, and {} is not that reference. "
        "Name it with --reference",
        *trained.config.model);
  }
  for (const Need& need : needs_) check_same_tokens(*own, trained, need.scoring->dataset());
  own_plan_ = assembly.plan(std::move(*own), Work::on(needs_.front().scoring->dataset()));
}

std::string Reference::file_name(const Need& need) const {
  return formatted("reference-{}.bin",
                   Checksum().add(fingerprint_).add(need.scoring->dataset().fingerprint()).hex());
}

bool Reference::lacks_scores() const {
  return std::ranges::any_of(
      needs_, [](const Need& need) { return need.scoring->lacks_reference_for(need.steps); });
}

void Reference::score_with_its_own_engine() {
  if (own_plan_) score_with(*assembly_.start(*own_plan_));
}

void Reference::score_with(EngineCore& engine) {
  if (!lacks_scores()) return;
  assembly_.log().note("scoring the pairs with the reference");
  assembly_.job().enter("while the reference scored the pairs");
  for (const Need& need : needs_) need.scoring->score_with_reference(engine, need.steps);
}

ModelFiles Reference::files() const {
  ModelFiles all;
  for (const Need& need : needs_) all[file_name(need)] = need.scoring->reference_bytes();
  return all;
}

}  // namespace zerotrain
