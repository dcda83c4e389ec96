#include "runtime/run/generator.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>

#include "core/random.h"
#include "core/regex.h"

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

int64_t new_token_limit(int64_t wanted, const Architecture& model, int64_t prompt_length,
                        Log& log) {
  const int64_t room = model.max_positions - prompt_length + 1;
  if (model.extrapolates || wanted <= room) return wanted;
  if (room < 1)
    throw InputError("the prompt has {} tokens, and this model has only {} positions",
                     prompt_length, model.max_positions);
  log.note(formatted("this model's {} positions leave room for {}", model.max_positions,
                     counted(room, "new token")));
  return room;
}

// Whether the cached keys were turned by frequencies that a sequence of this length no longer has.
bool outgrows_cache(const Architecture& model, int64_t length) {
  return std::ranges::count(model.rotary, length - 1, &Rotary::short_context) > 0;
}

// Where the marker begins in the text, whole or cut off by the text's end.
size_t start_of_marker(std::string_view text, std::string_view marker, size_t from) {
  if (marker.empty()) return text.size();
  while (from < text.size() && !marker.starts_with(text.substr(from, marker.size()))) ++from;
  return from;
}

void name_unread_settings(const CompanionFiles& files, Log& log) {
  const std::optional<Path> file = files.find(kGenerationConfig);
  if (!file) return;
  const Json settings = read_json_object(*file);
  std::vector<std::string> unread;
  for (const auto& [key, value] : settings.items()) {
    if (!value.is_null() && value != false &&
        !is_ascii_match(key, "_.*|.*_token_id|transformers_version|use_cache|cache_.*|output_.*"))
      unread.push_back(excerpt(key));
  }
  if (!unread.empty())
    log.note(formatted("these settings of {} are not used: {}", kGenerationConfig, join(unread)));
}

}  // namespace

Generator::Generator(const RunConfig& config, Job& job, Observer& observer)
    : observer_(observer),
      assembly_(config, job, observer),
      placement_(assembly_.place(Purpose::kInference)),
      tokenizer_(Tokenizer::from_files(model().files)),
      stops_(model().describe().stop_ids()) {
  name_unread_settings(model().files, observer);
}

// The answer may end at once, so only the prompt counts.
void Generator::load(int64_t prompt_length) {
  engine_ = assembly_.start(assembly_.plan(
      placement_, {.most_tokens_in = [=](int64_t) { return prompt_length; }, .generates = true}));
  assembly_.job().enter("during inference");
}

Generator::Continuation Generator::continue_from(const TokenIds& prompt, int64_t most_tokens) {
  if (prompt.empty() || std::ranges::max(prompt) >= model().architecture.vocabulary)
    throw InputError(
        "a prompt must give at least one token, and only tokens of the model's vocabulary");
  const int64_t limit =
      new_token_limit(most_tokens, model().architecture, std::ssize(prompt), observer_);
  const Sampler sampler(placement_.config);
  if (!engine_) load(std::ssize(prompt));
  auto cache = std::make_shared<BlockCache>();
  Continuation result;
  TokenIds unseen = prompt;
  size_t shown = 0;
  const auto show_up_to = [&](size_t end) {
    if (end > shown) observer_.text_generated(result.text.substr(shown, end - shown));
    shown = end;
  };
  for (int64_t position = 0; std::ssize(result.ids) < limit && !result.ended;) {
    if (position > 0 && outgrows_cache(model().architecture, position + 1)) {
      cache = std::make_shared<BlockCache>();
      position = 0;
      unseen = prompt;
      unseen.insert(unseen.end(), result.ids.begin(), result.ids.end());
    }
    const Tensors logits = engine_->infer(
        generation_batch(placement_.grid.data_rank == 0 ? unseen : TokenIds(), position, cache));
    position += std::ssize(unseen);
    const int32_t chosen =
        assembly_.job().rank() == 0 ? sampler.choose(logits[0][0].cpu(), position) : 0;
    const Buffer shared(
        at::full({1}, chosen, at::TensorOptions(at::kDouble).device(assembly_.device().aten())));
    engine_->mesh().world().broadcast(shared, 0);
    shared.wait();

    unseen = {shared.tensor().item<int32_t>()};
    result.ids.push_back(unseen[0]);
    result.ended = std::ranges::count(stops_, unseen[0]) > 0;
    if (result.ended) break;
    result.text += tokenizer_.decode(unseen);
    show_up_to(start_of_marker(result.text, stop_marker_, shown));
    result.ended = !stop_marker_.empty() && result.text.size() - shown >= stop_marker_.size();
    if (result.ended) result.text.resize(shown);
  }
  show_up_to(result.text.size());
  return result;
}

}  // namespace zerotrain
