#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>

#include "core/random.h"
#include "data/tokenizer/tokenizer.h"
#include "data/unicode.h"
#include "runtime/commands/commands.h"
#include "runtime/config/flags.h"
#include "runtime/run/setup.h"

namespace zerotrain {
namespace {

class Sampler {
 public:
  explicit Sampler(Config& config)
      : top_k_(config.optional_integer(flag_key("top-k"), Bounds::at_least(1))),
        top_p_(config.number(flag_key("top-p"), 1, {.most = 1, .open_below = true})),
        temperature_(config.number(flag_key("temperature"), top_k_ || top_p_ < 1 ? 1 : 0)),
        random_(KeyedRandom(config.integer(flag_key("seed"), kDefaultSeed)).with("sampling")) {}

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

TokenIds encode_prompt(Config& config, const Tokenizer& tokenizer, const Architecture& model) {
  const std::string key = flag_key("prompt");
  const std::string prompt = config.optional_text(key).value_or("");
  if (first_invalid_utf8(prompt)) throw InputError("--prompt is not UTF-8 text");
  TokenIds ids = tokenizer.encode_part(prompt, /*first=*/true, /*last=*/true);
  if (ids.empty() || std::ranges::max(ids) >= model.vocabulary) {
    config.reject(key,
                  "it must give at least one token, and only tokens of the model's vocabulary");
  }
  return ids;
}

int64_t new_token_limit(Config& config, const Architecture& model, int64_t prompt_length,
                        Log& log) {
  const int64_t wanted = config.integer(flag_key("max-new-tokens"), 128, Bounds::at_least(1));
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
Json generate(Config config, Job& job, Observer& observer) {
  require_flag(config, "prompt");
  const Sampler sampler(config);
  const Setup setup(config, job, Purpose::kInference, observer);
  const Tokenizer tokenizer = Tokenizer::from_files(setup.files);
  const TokenIds prompt = encode_prompt(config, tokenizer, setup.architecture);
  const int64_t limit = new_token_limit(config, setup.architecture, std::ssize(prompt), observer);
  const TokenIds stops = setup.describe().stop_ids();
  const std::unique_ptr<EngineCore> engine = setup.inference_engine(job, observer);

  const auto cache = std::make_shared<BlockCache>();
  TokenIds generated;
  std::string text;
  TokenIds unseen = prompt;
  for (int64_t position = 0; std::ssize(generated) < limit;) {
    const Tensors logits = engine->infer(
        generation_batch(setup.grid.data_rank == 0 ? unseen : TokenIds(), position, cache));
    position += std::ssize(unseen);
    const int32_t chosen = job.rank() == 0 ? sampler.choose(logits[0][0].cpu(), position) : 0;
    const Buffer shared(
        at::full({1}, chosen, at::TensorOptions(at::kDouble).device(setup.device->aten())));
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
