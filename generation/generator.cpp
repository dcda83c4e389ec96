#include "generation/generator.h"

#include <ATen/ops/full.h>

#include "models/token_batch.h"

namespace zerotrain {
namespace {

// Whether the cached keys were rotated by LongRoPE frequencies that a sequence of this length no
// longer has.
bool outgrows_cache(const Architecture& model, int64_t length) {
  return std::ranges::count(model.rope, length - 1, &Rope::short_context) > 0;
}

// Returns where the marker begins in the text, even if the text ends partway through the marker.
// Returns the text's size if there is no marker.
size_t start_of_marker(std::string_view text, std::string_view marker, size_t from) {
  if (marker.empty()) return text.size();
  while (from < text.size() && !marker.starts_with(text.substr(from, marker.size()))) ++from;
  return from;
}

}  // namespace

int64_t new_token_limit(const TokenIds& prompt, int64_t wanted, const Architecture& model,
                        Log& log) {
  if (prompt.empty() || std::ranges::max(prompt) >= model.vocabulary)
    throw InputError(
        "a prompt must give at least one token, and only tokens of the model's vocabulary");
  const int64_t left = model.max_positions - std::ssize(prompt) + 1;
  if (model.extrapolates || wanted <= left) return wanted;
  if (left < 1)
    throw InputError("the prompt has {} tokens, and this model has only {} positions",
                     prompt.size(), model.max_positions);
  log.note(formatted("this model's {} positions allow only {}", model.max_positions,
                     counted(left, "new token")));
  return left;
}

Generator::Generator(EngineCore& engine, const Architecture& model, const Tokenizer& tokenizer,
                     const SamplingOptions& sampling, StopConditions stops, Observer& observer)
    : engine_(engine),
      model_(model),
      tokenizer_(tokenizer),
      sampler_(sampling),
      stops_(std::move(stops)),
      observer_(observer) {}

Generator::Continuation Generator::continue_from(const TokenIds& prompt, int64_t limit) {
  Communicator& world = engine_.mesh().world();
  const bool computes = engine_.mesh().position().samples.rank == 0;
  auto cache = std::make_shared<BlockCache>();
  Continuation result;
  TokenIds uncached = prompt;
  size_t shown = 0;
  const auto show_up_to = [&](size_t end) {
    if (end > shown) observer_.text_generated(result.text.substr(shown, end - shown));
    shown = end;
  };
  for (int64_t position = 0; std::ssize(result.ids) < limit && !result.ended;) {
    if (position > 0 && outgrows_cache(model_, position + 1)) {
      cache = std::make_shared<BlockCache>();
      position = 0;
      uncached = prompt;
      uncached.insert(uncached.end(), result.ids.begin(), result.ids.end());
    }
    const Tensors logits =
        engine_.infer(generation_batch(computes ? uncached : TokenIds(), position, cache));
    position += std::ssize(uncached);
    const int32_t chosen = world.rank() == 0 ? sampler_.choose(logits[0][0].cpu(), position) : 0;
    const Buffer shared(
        at::full({1}, chosen, at::TensorOptions(at::kDouble).device(engine_.device())));
    world.broadcast(shared, 0);
    shared.wait();

    uncached = {shared.tensor().item<int32_t>()};
    result.ids.push_back(uncached[0]);
    result.ended = std::ranges::count(stops_.ids, uncached[0]) > 0;
    if (result.ended) break;
    result.text += tokenizer_.decode(uncached);
    show_up_to(start_of_marker(result.text, stops_.marker, shown));
    result.ended = !stops_.marker.empty() && result.text.size() - shown >= stops_.marker.size();
    if (result.ended) result.text.resize(shown);
  }
  show_up_to(result.text.size());
  return result;
}

}  // namespace zerotrain
