#include "runtime/setup/frozen_model.h"

#include "core/checksum.h"
#include "text/tokenizer/description.h"

namespace zerotrain {
namespace {

using TokenTexts = std::map<int64_t, std::string>;

// Nothing unless both models have a tokenizer.
std::optional<std::array<TokenTexts, 2>> tokens_of_both(const Placement& first,
                                                        const Placement& second) {
  if (!first.stored.files.find(kTokenizerFile) || !second.stored.files.find(kTokenizerFile))
    return std::nullopt;
  return std::array{tokens_of(describe_tokenizer(first.stored.files)),
                    tokens_of(describe_tokenizer(second.stored.files))};
}

void check_same_size(const Placement& reference, const Placement& trained) {
  const int64_t theirs = reference.stored.architecture.vocabulary;
  const int64_t ours = trained.stored.architecture.vocabulary;
  if (theirs == ours) return;
  throw InputError(
      "the reference has a vocabulary of {} tokens, and the model one of {}. Give a --reference "
      "with the same tokenizer",
      theirs, ours);
}

}  // namespace

std::string fingerprint_of_weights(const Placement& placement) {
  const StoredModel& model = placement.stored;
  if (!model.weights) return Checksum().add(formatted("seed {}", *placement.config.seed)).hex();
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
  check_same_size(reference, trained);
  auto tokens = tokens_of_both(reference, trained);
  if (!tokens) return;
  auto& [theirs, ours] = *tokens;
  const std::vector<bool> used = dataset.tokens_used(trained.stored.architecture.vocabulary);
  for (const auto& [id, text] : ours) {
    if (id < std::ssize(used) && used[id] && theirs[id] != text)
      throw InputError(
          "the data has the token {}, whose id {} means something else to the reference. Give a "
          "--reference with the same tokenizer",
          excerpt(text), id);
  }
}

int64_t shared_vocabulary(const Placement& frozen, const Placement& trained) {
  return std::min(frozen.stored.architecture.vocabulary, trained.stored.architecture.vocabulary);
}

void check_can_run_beside(const Placement& frozen, const Placement& trained, int64_t longest) {
  const bool is_teacher = trained.objective.traits().takes_teacher;
  const char* role = is_teacher ? "teacher" : "reference";
  if (!is_teacher) check_same_size(frozen, trained);
  if (const Architecture& model = frozen.stored.architecture;
      longest > model.max_positions && !model.extrapolates) {
    throw InputError(
        "the {} has only {} positions, and a sample may have {}. Lower --seq-len or "
        "--max-new-tokens",
        role, model.max_positions, counted(longest, "token"));
  }
  auto tokens = tokens_of_both(frozen, trained);
  if (!tokens && frozen.stored.architecture.vocabulary != trained.stored.architecture.vocabulary) {
    throw InputError(
        "the {}'s vocabulary differs from the model's in size, and one of them has no {} to show "
        "that "
        "the extra rows are padding. Give both models their tokenizer",
        role, kTokenizerFile);
  }
  if (!tokens) return;
  const auto meaning = [](const Placement& model, const TokenTexts& texts, int64_t id) {
    const auto found = texts.find(id);
    return found == texts.end() || id >= model.stored.architecture.vocabulary
               ? "no token"
               : excerpt(found->second);
  };
  const int64_t rows =
      std::max(frozen.stored.architecture.vocabulary, trained.stored.architecture.vocabulary);
  for (int64_t id = 0; id < rows; ++id) {
    const std::string theirs = meaning(frozen, tokens->front(), id);
    const std::string ours = meaning(trained, tokens->back(), id);
    if (theirs != ours)
      throw InputError(
          "the id {} is {} to the model, but {} to the {}. Give a --{} with the same tokenizer", id,
          ours, theirs, role, role);
  }
}

FrozenWorkload workload_of_frozen(const Placement& frozen) {
  return {frozen.stored.architecture, frozen.partition_rules, frozen.memory.tuning,
          frozen.objective.traits().takes_teacher};
}

RunPlan plan_beside(const RunPlan& trained, StoredModel frozen) {
  Placement placement = place_beside(trained.placement, std::move(frozen));
  Verdict verdict{.settings = placement.memory, .head_rows = trained.engine.head_rows};
  verdict.settings.passes = trained.passes;
  Log silent;
  return plan_as_judged(std::move(placement), {}, verdict, silent);
}

}  // namespace zerotrain
