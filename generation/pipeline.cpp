#include "generation/pipeline.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include "core/json.h"
#include "core/random.h"
#include "generation/sampler.h"
#include "models/token_batch.h"

namespace zerotrain {
namespace {

constexpr int64_t kUnreadId = -1;  // the token is still only on the device
constexpr int64_t kResultFields = 2;
constexpr int64_t kWordBytes = 4;

Shape with_tokens(Shape shape, int64_t tokens) {
  std::ranges::replace(shape, 0, tokens);
  return shape;
}

// Each tensor starts on a boundary of 16 bytes, as the fastest kernels need.
int64_t words_of(const Shape& shape, at::ScalarType type) {
  return round_up(element_count(shape) * static_cast<int64_t>(at::elementSize(type)), 16) /
         kWordBytes;
}

// Calls visit(index, shape, type, words) for each of the tensors, as they lie in a buffer. Returns
// the size of all.
int64_t lay_out(const auto& tensors, int64_t tokens, const auto& visit) {
  Range words;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i]) continue;
    const Shape shape = with_tokens(tensors[i]->shape, tokens);
    words = {words.end, words.end + words_of(shape, tensors[i]->type)};
    visit(i, shape, tensors[i]->type, words);
  }
  return words.end;
}

int64_t words_of(const auto& tensors, int64_t tokens) {
  return lay_out(tensors, tokens, [](auto&&...) {});
}

Tensors views_in(const Buffer& buffer, const auto& tensors, int64_t tokens) {
  Tensors views(tensors.size());
  lay_out(tensors, tokens, [&](size_t i, const Shape& shape, at::ScalarType type, Range words) {
    views[i] =
        buffer.slice(words).tensor().view(type).narrow(0, 0, element_count(shape)).view(shape);
  });
  return views;
}

}  // namespace

// Everything that the device must know of a pass goes up in one copy.
struct GenerationPipeline::Flight {
  Flight(ScheduledPass scheduled, uint64_t seed, at::Device device) : pass(std::move(scheduled)) {
    enum Column : uint8_t {
      kIds,
      kPositions,
      kSlots,
      kRows,
      kFirstPages,
      kPages,
      kTargets,
      kKeys,
      kColumns
    };
    std::array<std::vector<int64_t>, kColumns> columns;
    const auto add = [&](const ScheduledPass::Chunk& chunk) {
      const TokenIds& known = chunk.sequence->tokens;
      for (int64_t at = chunk.positions.begin; at < chunk.positions.end; ++at) {
        columns[kIds].push_back(at < std::ssize(known) ? known[at] : kUnreadId);
        columns[kPositions].push_back(at);
        columns[kSlots].push_back(chunk.slot);
        columns[kRows].push_back(chunk.pages[at / kPageTokens] * kPageTokens + at % kPageTokens);
        columns[kFirstPages].push_back(std::ssize(columns[kPages]));
      }
      std::ranges::copy(chunk.pages, std::back_inserter(columns[kPages]));
      cached.sequences.add(chunk.positions.size(), chunk.length);
      cached.paged.longest = std::max(cached.paged.longest, chunk.positions.end);
    };
    for (const ScheduledPass::Chunk& chunk : pass.prefills) {
      add(chunk);
      cached.prefill_slots.push_back(chunk.slot);
      if (chunk.positions.begin == 0)
        cached.paged.fresh.add(chunk.positions.end, chunk.positions.end);
    }
    const KeyedRandom random = KeyedRandom(seed).with("sampling");
    for (const ScheduledPass::Chunk& chunk : pass.decodes) {
      columns[kTargets].push_back(std::ssize(columns[kIds]));
      add(chunk);
      const GrowingSequence& sequence = *chunk.sequence;
      columns[kKeys].push_back(static_cast<int64_t>(
          random.with(sequence.request->number).with(sequence.answers.begin).bits(chunk.length)));
    }

    std::vector<int64_t> all;
    std::vector<int64_t> sizes;
    for (const std::vector<int64_t>& column : columns) {
      all.insert(all.end(), column.begin(), column.end());
      sizes.push_back(std::ssize(column));
    }
    const Tensors sent = sent_to(device, at::tensor(at::ArrayRef(all))).split_with_sizes(sizes);
    std::tie(ids, slots, target_rows, keys) =
        std::tie(sent[kIds], sent[kSlots], sent[kTargets], sent[kKeys]);
    PagedTokens& paged = cached.paged;
    std::tie(paged.rows, paged.positions, paged.first_pages, paged.pages) =
        std::tie(sent[kRows], sent[kPositions], sent[kFirstPages], sent[kPages]);
    paged.fresh.uploaded = std::make_shared<Tensors>();
    cached.decode_slots = slots.slice(0, tokens() - keys.size(0));
  }

  int64_t tokens() const { return ids.size(0); }

  ScheduledPass pass;
  CachedPass cached;
  at::Tensor ids;
  at::Tensor slots;  // each token's
  at::Tensor target_rows;
  at::Tensor keys;  // for each decode
};

GenerationPipeline::GenerationPipeline(EngineCore& engine, const PipelineOptions& options)
    : engine_(engine),
      options_(options),
      stages_(engine.mesh().pipeline()),
      blocks_(engine.hold(options.blocks, options.bounds.held_bytes)),
      cache_(blocks_in(engine.model(), options.blocks),
             {options.bounds, engine.dtype(),
              options.position.is_last() && options.sampling.repetition_penalty != 1
                  ? options.vocabulary
                  : 0},
             engine.memory_tracker()),
      flights_(options.position.stages.size) {
  const int stages = options.position.stages.size;
  MemoryTracker& memory = engine.memory_tracker();
  const int64_t results =
      kResultFields * options.most_unread_ticks * options.bounds.decodes_in_a_pass(stages);
  latest_tokens_ = memory.allocate({.count = options.bounds.sequences, .dtype = DType::kFp64});
  results_ = memory.allocate({.count = results, .dtype = DType::kFp64});
  results_on_host_ =
      memory.allocate({.count = results, .dtype = DType::kFp64, .place = {Memory::kHost}});
  if (stages > 1) learn_what_stages_pass_on();
  received_ =
      memory.allocate({.count = words_of(inputs_, options.bounds.tokens_in_a_pass(stages))});
  sent_ = memory.allocate({.count = words_of(outputs_, options.bounds.tokens_in_a_pass(stages))});
}

// A pass without tokens goes through the stages, and each tells the next what came out.
void GenerationPipeline::learn_what_stages_pass_on() {
  const MeshView& stages = options_.position.stages;
  const Flight empty({}, 0, engine_.device());
  for (int stage = 0; stage + 1 < stages.size; ++stage) {
    Json described = Json::array();
    if (stage == stages.rank) {
      Tensors inputs;
      for (const std::optional<Passed>& input : inputs_)
        inputs.push_back(input ? empty.ids.new_empty(input->shape, input->type) : at::Tensor());
      for (const at::Tensor& output : forward(empty, inputs)) {
        outputs_.emplace_back();
        described.emplace_back();
        if (!output.defined()) continue;
        outputs_.back() = Passed{output.sizes().vec(), output.scalar_type()};
        described.back() = {outputs_.back()->shape, output.scalar_type()};
      }
    }
    const std::vector<std::string> of_ranks = engine_.job().exchange(described.dump());
    if (stage + 1 != stages.rank) continue;
    for (const Json& input : Json::parse(of_ranks[engine_.job().rank() - stages.stride]))
      inputs_.push_back(input.is_null() ? std::nullopt : std::optional(Passed{input[0], input[1]}));
  }
}

bool GenerationPipeline::is_idle() const {
  return std::ranges::count(flights_, nullptr) == std::ssize(flights_);
}

void GenerationPipeline::tick(ScheduledPass pass) {
  // Even a pass without tokens may have to clear or copy something.
  const bool has_work =
      pass.has_tokens() || !pass.cleared_slots.empty() || !pass.copied_slots.to.empty();
  flights_.front() =
      has_work ? std::make_shared<Flight>(std::move(pass), options_.sampling.seed, engine_.device())
               : nullptr;
  if (const auto& own = flights_[options_.position.stages.rank]) {
    engine_.memory_tracker().device().compute().submit(
        {"generate"}, {.reads = {received_}, .writes = {sent_, results_}}, [&] { compute(*own); });
  }
  pass_on_activations();
  if (flights_.back() && !flights_.back()->pass.decodes.empty()) deliver_tokens(*flights_.back());
  flights_.pop_back();
  flights_.emplace_front();
}

Tensors GenerationPipeline::forward(const Flight& flight, Tensors inputs) {
  const at::Tensor latest = latest_tokens_.tensor().index_select(0, flight.slots).to(at::kLong);
  TokenBatch batch;
  batch.ids = at::where(flight.ids == kUnreadId, latest, flight.ids);
  batch.positions = flight.cached.paged.positions;
  batch.target_rows = flight.target_rows;
  batch.cache = cache_.of_blocks();
  cache_.mark(flight.slots, batch.ids);
  return engine_.infer(blocks_, batch.as_batch(), flight.cached, std::move(inputs));
}

Buffer GenerationPipeline::results_of(const Flight& flight) const {
  return results_.slice(
      Range{0, flight.keys.size(0)}.shifted(std::ssize(unread_)).scaled(kResultFields));
}

void GenerationPipeline::compute(const Flight& flight) {
  cache_.prepare(flight.pass);
  if (flight.tokens() == 0) return;
  const Tensors outputs = forward(flight, views_in(received_, inputs_, flight.tokens()));
  const Tensors targets = views_in(sent_, outputs_, flight.tokens());
  for (size_t i = 0; i < targets.size(); ++i) {
    if (targets[i].defined()) targets[i].copy_(outputs[i]);
  }
  if (!options_.position.is_last() || flight.pass.decodes.empty()) return;
  const at::Tensor marks = cache_.marks();
  const at::Tensor results =
      sample(engine_.kernels(), outputs[0], options_.sampling, flight.keys,
             marks.defined() ? marks.index_select(0, flight.cached.decode_slots) : marks);
  results_of(flight).tensor().copy_(results.flatten());
}

void GenerationPipeline::pass_on_activations() {
  if (std::all_of(flights_.begin(), flights_.end() - 1, [](const auto& flight) { return !flight; }))
    return;
  const int stage = stages_.rank();
  const auto tokens_at = [&](int index) { return flights_[index] ? flights_[index]->tokens() : 0; };
  RowCounts from(stages_.size());
  RowCounts to(stages_.size());
  const int64_t arriving =
      stage > 0 ? from[stage - 1] = words_of(inputs_, tokens_at(stage - 1)) : 0;
  const int64_t leaving =
      options_.position.is_last() ? 0 : to[stage + 1] = words_of(outputs_, tokens_at(stage));
  stages_.all_to_all(received_.slice({0, arriving}), from, sent_.slice({0, leaving}), to);
}

// Expert-parallel ranks might round differently, and must not come to different tokens.
void GenerationPipeline::deliver_tokens(const Flight& flight) {
  const Buffer results = results_of(flight);
  if (options_.position.is_last()) engine_.mesh().experts().broadcast(results, 0);
  if (flights_.size() > 1) stages_.broadcast(results, stages_.size() - 1);
  engine_.memory_tracker().device().compute().submit({"generate"}, {.reads = {results}}, [&] {
    latest_tokens_.tensor().index_copy_(0, flight.cached.decode_slots,
                                        results.tensor().view({-1, kResultFields}).select(1, 0));
  });
  for (const ScheduledPass::Chunk& chunk : flight.pass.decodes) unread_.push_back(chunk.sequence);
}

std::vector<GenerationPipeline::Token> GenerationPipeline::read() {
  std::vector<Token> tokens;
  if (unread_.empty()) return tokens;
  const Range all{0, kResultFields * std::ssize(unread_)};
  engine_.memory_tracker()
      .device()
      .stream(Lane::kDirectCopy)
      .copy(results_on_host_.slice(all), results_.slice(all));
  results_on_host_.wait();
  const double* result = results_on_host_.tensor().data_ptr<double>();
  for (auto& sequence : std::exchange(unread_, {})) {
    tokens.push_back(
        {std::move(sequence), static_cast<int32_t>(result[0]), static_cast<float>(result[1])});
    result += kResultFields;
  }
  return tokens;
}

}  // namespace zerotrain
