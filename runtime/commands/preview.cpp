#include <utility>
#include <vector>

#include "comm/job/cores.h"
#include "runtime/commands/commands.h"
#include "runtime/setup/data_source.h"
#include "runtime/setup/engine_builder.h"
#include "text/tokenizer/tokenizer.h"

namespace zerotrain {
namespace {

// The first token is never a target, whatever its label is. A label that differs from its token is
// shown before that token.
Json describe_sequence(const Sequence& sequence, const std::optional<Tokenizer>& tokenizer) {
  std::vector<std::pair<bool, TokenIds>> runs;
  const auto show = [&](int32_t id, bool trained) {
    if (runs.empty() || runs.back().first != trained) runs.emplace_back(trained, TokenIds());
    runs.back().second.push_back(id);
  };
  for (size_t i = 0; i < sequence.tokens.size(); ++i) {
    const int32_t label = i > 0 ? sequence.labels[i] : kIgnoredLabel;
    if (label != kIgnoredLabel) show(label, true);
    if (label != sequence.tokens[i]) show(sequence.tokens[i], false);
  }
  Json segments = Json::array();
  for (const auto& [trained, ids] : runs) {
    segments.push_back({{"trained", trained},
                        {"text", tokenizer ? tokenizer->decode(ids) : join(ids, " ") + " "}});
  }
  return {{"input_ids", TokenIds(sequence.tokens.begin(), sequence.tokens.end())},
          {"labels", TokenIds(sequence.labels.begin(), sequence.labels.end())},
          {"stretches", segments}};
}

}  // namespace

Json preview_data(const RunConfig& config, int64_t shown, Log& log) {
  Job alone;
  const StoredModel model =
      with_new_tokens(open_model(config, StoredParts::kNoWeights, alone, log), config, log);
  DataSource source(config, model, usable_cores(), alone);
  const Dataset dataset = source.open(config.data, Use::kTraining, alone, log);
  std::optional<Tokenizer> tokenizer;
  try {
    tokenizer = Tokenizer::from_files(model.files);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the data is ids, and is shown so
  }

  Json examples = Json::array();
  for (int64_t index = 0; index < dataset.size() && std::ssize(examples) < shown; ++index) {
    for (const Sequence& sequence : dataset[index]) {
      if (std::ssize(examples) < shown) examples.push_back(describe_sequence(sequence, tokenizer));
    }
  }
  const Provenance& provenance = dataset.provenance();
  return {{"records", provenance.records},
          {"skipped_records", provenance.skipped_records},
          {"samples", dataset.size()},
          {"tokens", dataset.total().tokens},
          {"target_tokens", dataset.total().targets},
          {"seq_len", source.options.seq_len},
          {"max_length", source.options.max_length},
          {"left_out", provenance.left_out},
          {"lengths", provenance.lengths},
          {"examples", examples}};
}

}  // namespace zerotrain
