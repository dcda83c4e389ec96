#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>

#include "core/random.h"
#include "data/tokenizer/tokenizer.h"
#include "data/unicode.h"
#include "runtime/commands/commands.h"
#include "runtime/run/assembly.h"

namespace zerotrain {
namespace {

class Sampler {
 public:
  explicit Sampler(const RunConfig& config)
      : top_k_(config.top_k.if_given()),
        top_p_(*config.top_p),
        temperature_(config.temperature.value_or(top_k_ || top_p_ < 1 ? 1 : 0)),
        random_(KeyedRandom(*config.seed).with("sampling")) {}

  // Applies temperature, top-k and top-p in that order, as transformers does.
  int32_t choose(const at::Tensor& logits, int64_t position) const {
    if (logits.isnan().any().item<bool>())
      throw Error("the model's logits are NaN. Try --dtype bf16 or fp32");
    if (temperature_ == 0) return logits.argmax().item<int32_t>();
    const auto [sorted, ids] = logits.to(at::kDouble).sort(/*stable=*/true, 0, /*descending=*/true);
    const at::Tensor cumulative = (sorted.slice(0, 0, top_k_) / temperature_).softmax(0).cumsum(0);
    const int64_t last =
        std::min(cumulative.lt(top_p_).sum().item<int64_t>(), cumulative.size(0) - 1);
    const double drawn = random_.uniform(position) * cumulative[last].item<double>();
    return ids[std::min(cumulative.le(drawn).sum().item<int64_t>(), last)].item<int32_t>();
  }

 private:
  std::optional<int64_t> top_k_;
  double top_p_;
  double temperature_;
  KeyedRandom random_;
};

TokenIds encode_prompt(const RunConfig& config, const Tokenizer& tokenizer,
                       const Architecture& model) {
  const std::string prompt = *config.prompt;
  if (first_invalid_utf8(prompt)) throw InputError("--prompt is not UTF-8 text");
  TokenIds ids = tokenizer.encode_part(prompt, /*first=*/true, /*last=*/true);
  if (ids.empty() || std::ranges::max(ids) >= model.vocabulary) {
    config.prompt.reject(
        "it must give at least one token, and only tokens of the model's vocabulary");
  }
  return ids;
}

int64_t new_token_limit(const RunConfig& config, const Architecture& model, int64_t prompt_length,
                        Log& log) {
  const int64_t wanted = *config.max_new_tokens;
  const int64_t room = model.max_positions - prompt_length + 1;
  if (model.extrapolates || wanted <= room) return wanted;
  if (room < 1)
    throw InputError("the prompt has {} tokens, and this model has only {} positions",
                     prompt_length, model.max_positions);
  log.note(formatted("this model's {} positions leave room for {}", model.max_positions,
                     counted(room, "new token")));
  return room;
}

}  // namespace

// The first tensor-parallel group computes. The other ranks only lend their shards of the weights.
Json generate(const RunConfig& config, Job& job, Observer& observer) {
  config.prompt.require();
  const Sampler sampler(config);
  const Assembly assembly(config, job, observer);
  const Placement placement = assembly.place(Purpose::kInference);
  const StoredModel& model = placement.stored;
  const Tokenizer tokenizer = Tokenizer::from_files(model.files);
  const TokenIds prompt = encode_prompt(config, tokenizer, model.architecture);
  const int64_t limit = new_token_limit(config, model.architecture, std::ssize(prompt), observer);
  const TokenIds stops = model.describe().stop_ids();
  // The answer may end at once, so only the prompt counts.
  const RunPlan plan = assembly.plan(
      placement,
      {.most_tokens_in = [&](int64_t) { return std::ssize(prompt); }, .generates = true});
  const std::unique_ptr<EngineCore> engine = assembly.start(plan);
  job.enter("during inference");

  const auto cache = std::make_shared<BlockCache>();
  TokenIds generated;
  std::string text;
  TokenIds unseen = prompt;
  for (int64_t position = 0; std::ssize(generated) < limit;) {
    const Tensors logits = engine->infer(
        generation_batch(placement.grid.data_rank == 0 ? unseen : TokenIds(), position, cache));
    position += std::ssize(unseen);
    const int32_t chosen = job.rank() == 0 ? sampler.choose(logits[0][0].cpu(), position) : 0;
    const Buffer shared(
        at::full({1}, chosen, at::TensorOptions(at::kDouble).device(assembly.device().aten())));
    engine->mesh().world().broadcast(shared, 0);
    shared.wait();

    unseen = {shared.tensor().item<int32_t>()};
    generated.push_back(unseen[0]);
    if (std::ranges::count(stops, unseen[0]) > 0) break;
    const std::string piece = tokenizer.decode(unseen);
    observer.text_generated(piece);
    text += piece;
  }
  return {{"text", text},
          {"token_ids", generated},
          {"prompt_token_ids", prompt},
          {"peak_memory_bytes", engine->ledger().peak_device_bytes()}};
}

}  // namespace zerotrain
