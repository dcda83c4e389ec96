#include "comm/cores.h"
#include "data/tokenizer.h"
#include "runtime/commands.h"
#include "runtime/setup.h"

namespace zerotrain {
namespace {

// Nothing predicts the first token, whatever its label is.
Json describe_sequence(const Sequence& sequence, const std::optional<Tokenizer>& tokenizer) {
  const auto is_trained = [&](size_t i) { return i > 0 && sequence.labels[i] != kIgnoredLabel; };
  Json stretches = Json::array();
  for (size_t begin = 0, end = 0; begin < sequence.tokens.size(); begin = end) {
    while (end < sequence.tokens.size() && is_trained(end) == is_trained(begin)) ++end;
    const std::span ids = sequence.tokens.subspan(begin, end - begin);
    stretches.push_back({{"trained", is_trained(begin)},
                         {"text", tokenizer ? tokenizer->decode(ids) : join(ids, " ") + " "}});
  }
  return {{"input_ids", TokenIds(sequence.tokens.begin(), sequence.tokens.end())},
          {"labels", TokenIds(sequence.labels.begin(), sequence.labels.end())},
          {"stretches", stretches}};
}

}  // namespace

Json preview_data(Config config, int64_t shown, Log& log) {
  Job alone;
  const StoredModel model = open_model(config, alone, Purpose::kTrainingFromScratch, log);
  const DataSource source(config, model.folder, model.architecture, usable_cores(), alone);
  const Dataset dataset = source.open(config, "data", alone, log);
  std::optional<Tokenizer> tokenizer;
  try {
    tokenizer = Tokenizer::from_folder(model.folder);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the data is ids, and is shown so
  }

  Json examples = Json::array();
  for (int64_t index = 0; index < dataset.size() && std::ssize(examples) < shown; ++index) {
    for (const Sequence& sequence : dataset[index]) {
      if (std::ssize(examples) < shown) examples.push_back(describe_sequence(sequence, tokenizer));
    }
  }
  return {{"records", dataset.total().sequences},
          {"samples", dataset.size()},
          {"tokens", dataset.total().tokens},
          {"target_tokens", dataset.total().targets},
          {"seq_len", source.options.max_length},
          {"lengths", dataset.provenance().record_lengths},
          {"examples", examples}};
}

}  // namespace zerotrain
