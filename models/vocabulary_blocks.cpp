// The embedding and the head. Tensor parallelism gives each rank a range of the vocabulary.
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>

#include "core/text.h"
#include "kernels/embedding.h"
#include "kernels/head_loss.h"
#include "kernels/linear.h"
#include "models/language_blocks.h"
#include "models/metric_accumulators.h"
#include "models/parallel/collectives.h"
#include "models/rope_table.h"
#include "models/sublayers/balancing.h"

namespace zerotrain {
namespace {

// PEFT's trainable tokens: trainable rows that replace some rows of a frozen table. Every rank
// holds all of them, and uses the ones in its range of the vocabulary.
class TokenRows {
 public:
  TokenRows() = default;
  TokenRows(const Blueprint& blueprint, ParameterList& parameters, const std::string& module,
            Range own, bool tensor_parallel) {
    const std::vector<int64_t> ids = blueprint.tuning.token_rows_of(module);
    if (ids.empty()) return;
    Parameter rows = Parameter::whole(formatted("{}{}", module, kTokenRows),
                                      {std::ssize(ids), blueprint.architecture.hidden_size});
    rows.replication = blueprint.plan.replicated();
    rows.replication.partial_gradient = tensor_parallel;
    rows_ = parameters.add(std::move(rows));
    for (int64_t place = 0; place < std::ssize(ids); ++place) {
      if (ids[place] == blueprint.architecture.padding_id) padding_place_ = place;
      if (ids[place] < own.begin || ids[place] >= own.end) continue;
      ids_.push_back(ids[place]);
      places_.push_back(place);
    }
  }

  // `looked_up` has a row for each of `ids`. On a rank that uses no row the result must require a
  // gradient too, or that rank would skip the all-reduce in the first layer's backward.
  at::Tensor replace_in(const at::Tensor& looked_up, const at::Tensor& ids, const Tensors& weights,
                        const Kernels& kernels, int64_t vocabulary) const {
    if (!rows_) return looked_up;
    const at::Tensor places = ids.new_full({vocabulary}, -1)
                                  .index_copy_(0, beside(ids, ids_), beside(ids, places_))
                                  .index_select(0, ids);
    return looked_up.masked_fill(places.ge(0).unsqueeze(1), 0) +
           look_up_rows(kernels, rows_.in(weights), places, {padding_place_, /*may_miss=*/true});
  }

  void replace_in(Head& head, const Tensors& weights, const Kernels& kernels) const {
    if (ids_.empty()) return;
    head.replaced_ids = beside(head.weight, ids_) - head.first_id;
    head.replacements = look_up_rows(kernels, rows_.in(weights), beside(head.weight, places_));
  }

 private:
  static at::Tensor beside(const at::Tensor& other, const std::vector<int64_t>& numbers) {
    return sent_to(other.device(), at::tensor(at::ArrayRef(numbers)));
  }

  ParameterList::Handle rows_;
  std::vector<int64_t> ids_;
  std::vector<int64_t> places_;  // for each of `ids_`, its index in `rows_`
  int64_t padding_place_ = -1;
};

// This rank's rows of the embedding or of the head.
struct VocabularyTable {
  VocabularyTable(const Blueprint& blueprint, ParameterList& parameters, const std::string& module)
      : vocabulary(blueprint.architecture.vocabulary),
        hidden_size(blueprint.architecture.hidden_size) {
    const Architecture& model = blueprint.architecture;
    std::vector<std::string> names = {module + ".weight"};
    if (model.tied_head) names = {model.names.embedding + ".weight", model.names.head + ".weight"};
    tensor_parallel = blueprint.plan.partitions({{names, PartitionType::kColumn}});
    rows = tensor_parallel ? blueprint.plan.local_range(vocabulary, "vocabulary")
                           : Range{0, vocabulary};
    const Shape shape = {vocabulary, model.hidden_size};
    trains = blueprint.tuning.trains(names.front());
    weight = parameters.add(
        {.name = names.front(),
         .shape = {rows.size(), model.hidden_size},
         .pieces = {Slice::of_box(names.front(), shape, Box::along(shape, 0, rows))},
         .initializer = {.deviation = model.initial_deviation},
         .replication = tensor_parallel ? Replication{} : blueprint.plan.replicated(),
         .trainable = trains});
    token_rows = {blueprint, parameters, model.tied_head ? model.names.embedding : module, rows,
                  tensor_parallel};
  }

  int64_t vocabulary;
  int64_t hidden_size;
  bool tensor_parallel;
  bool trains;
  Range rows;
  ParameterList::Handle weight;
  TokenRows token_rows;
};

class EmbeddingBlock final : public LanguageBlock {
 public:
  explicit EmbeddingBlock(const Blueprint& blueprint)
      : table_(blueprint, parameters_, blueprint.architecture.names.embedding),
        padding_id_(blueprint.architecture.padding_id),
        scale_(blueprint.architecture.embedding_scale),
        rope_(blueprint.architecture.rope),
        passes_on_(std::ranges::any_of(blueprint.architecture.traits(),
                                       &SublayerTraits::reads_embeddings)),
        dropout_(blueprint.architecture.dropout.embedding, "embedding") {
    const Architecture& model = blueprint.architecture;
    if (model.names.positions.empty()) return;
    Parameter positions = Parameter::whole(model.names.positions + ".weight",
                                           {model.max_positions, model.hidden_size},
                                           {.deviation = model.initial_deviation});
    blueprint.plan.partitions({{{positions.name}, PartitionType::kNone}});
    positions.replication = blueprint.plan.replicated();
    positions.trainable = blueprint.tuning.trains(positions.name);
    positions_ = parameters_.add(std::move(positions));
  }

  Tensors forward(const Tensors& weights, const Tensors& /*inputs*/,
                  const BlockContext& block_context) const override {
    const ForwardContext context(block_context);
    const at::Tensor& positions = context.batch.positions;
    at::Tensor hidden = look_up(weights, context.batch.ids, context);
    // As in transformers, the scale is rounded to the model's precision.
    if (scale_ != 1) hidden = hidden * hidden.new_full({}, scale_);
    if (positions_)
      hidden = hidden + look_up_rows(context.kernels, positions_.in(weights), positions);
    const auto table = [&](size_t kind) {
      if (kind >= rope_.size()) return at::Tensor();
      return rope_table_of(rope_[kind], context);
    };
    hidden = dropout_(hidden, context);
    return Residual{.hidden = hidden,
                    .rope = {table(0), table(1)},
                    .embedded = passes_on_ ? hidden : at::Tensor()}
        .as_outputs();
  }

  Cost cost(const PlannedBatch& batch) const override {
    const int64_t hidden = batch.tokens * table_.hidden_size * batch.element_bytes;
    return {.scratch_bytes = 2 * hidden,
            .output_bytes = hidden,
            .all_reduces = {.forward_bytes = table_.tensor_parallel ? hidden : 0},
            .operations = {.elementwise = {2 * hidden, table_.trains ? 3 * hidden : 0, 8}}};
  }

 private:
  at::Tensor look_up(const Tensors& weights, const at::Tensor& ids,
                     const ForwardContext& context) const {
    const int64_t first = table_.rows.begin;
    at::Tensor own =
        look_up_rows(context.kernels, table_.weight.in(weights), first > 0 ? ids - first : ids,
                     {padding_id_ - first, /*may_miss=*/table_.tensor_parallel});
    if (!context.batch.without_adapters)
      own = table_.token_rows.replace_in(own, ids, weights, context.kernels, table_.vocabulary);
    return table_.tensor_parallel ? leave_parallel_region(own, context.mesh.tensor()) : own;
  }

  VocabularyTable table_;
  ParameterList::Handle positions_;
  int64_t padding_id_;
  double scale_;
  std::vector<Rope> rope_;
  bool passes_on_;  // the layers read the embeddings too
  DropoutSite dropout_;
};

// The targets that this rank's tokens predict. Under sequence parallelism, the head makes the whole
// tile's result from the ranks' parts, so that all of them return the same.
class OwnTargets {
 public:
  explicit OwnTargets(const ForwardContext& context)
      : context_(context), range_(context.own_targets()) {}

  // Their places among this rank's tokens.
  at::Tensor rows() const {
    const at::Tensor in_tile = part_of(context_.tile.target_rows);
    return context_.is_split ? in_tile - context_.own_tokens.begin : in_tile;
  }
  at::Tensor part_of(const at::Tensor& all) const {
    return all.narrow(0, range_.begin, range_.size());
  }
  at::Tensor summed(const at::Tensor& term) const {
    return context_.is_split ? leave_parallel_region(term, context_.mesh.sequence()) : term;
  }
  // `part` has a row for each of these targets.
  at::Tensor joined(const at::Tensor& part) const {
    if (!context_.is_split) return part;
    Shape padding(2 * (part.dim() - 1), 0);
    padding.insert(padding.end(), {range_.begin, context_.tile.target_rows.size(0) - range_.end});
    return summed(at::constant_pad_nd(part, padding));
  }

 private:
  const ForwardContext& context_;
  Range range_;
};

// What all sequence-parallel ranks compute alike goes into the metrics of only the first.
BlockContext counting_once(BlockContext context) {
  if (context.engine->mesh.sequence().rank() == 0) return context;
  auto engine = std::make_shared<EngineContext>(*context.engine);
  engine->accumulators.reset();
  context.engine = std::move(engine);
  return context;
}

class HeadBlock final : public LanguageBlock {
 public:
  explicit HeadBlock(const Blueprint& blueprint)
      : norm_(blueprint, parameters_, blueprint.architecture.names.final_norm),
        table_(blueprint, parameters_, blueprint.architecture.names.head),
        softcap_(blueprint.architecture.logit_softcap),
        logit_divisor_(blueprint.architecture.logit_divisor),
        balancing_weight_(blueprint.architecture.balancing_weight),
        routed_layers_(std::ranges::count_if(
            blueprint.architecture.traits(),
            [](const SublayerTraits& sublayer) { return sublayer.experts.has_value(); })) {
    if (!blueprint.architecture.head_bias) return;
    const std::string name = blueprint.architecture.names.head + ".bias";
    const Shape shape = {table_.vocabulary};
    bias_ = parameters_.add(
        {.name = name,
         .shape = {table_.rows.size()},
         .pieces = {Slice::of_box(name, shape, Box::along(shape, 0, table_.rows))},
         .replication = table_.tensor_parallel ? Replication{} : blueprint.plan.replicated(),
         .trainable = blueprint.tuning.trains(name),
         .bias_or_norm = true});
  }

  Tensors forward(const Tensors& weights, const Tensors& inputs,
                  const BlockContext& block_context) const override {
    const ForwardContext context(block_context);
    const TokenBatch& batch = context.batch;
    Communicator& group = context.mesh.tensor();
    // Tokens that predict nothing need no logits.
    const Residual residual = Residual::from(inputs);
    const OwnTargets own(context);
    at::Tensor hidden = residual.hidden.index_select(0, own.rows());
    if (batch.skips_head) return {own.joined(hidden)};
    hidden = norm_(weights, hidden, {}, context).out;
    if (table_.tensor_parallel) hidden = enter_parallel_region(hidden, group);
    Head head{.weight = table_.weight.in(weights),
              .bias = bias_.in(weights),
              .softcap = softcap_,
              .temperature = batch.temperature * logit_divisor_,
              .first_id = table_.rows.begin};
    if (table_.tensor_parallel)
      head.gather_parts = [&group](const at::Tensor& part) { return stack_ranks(part, group); };
    if (!batch.without_adapters) table_.token_rows.replace_in(head, weights, context.kernels);
    if (!batch.target_ids.defined()) return {own.joined(full_logits(hidden, head, context))};

    const at::Tensor own_ids = own.part_of(batch.target_ids) - table_.rows.begin;
    const int64_t chunk_rows = head_chunk_rows(table_.vocabulary, context.head_rows);
    if (batch.objective) {
      return {batch.objective(
          own.joined(target_log_probabilities(context.kernels, hidden, head, own_ids, chunk_rows)),
          counting_once(block_context))};
    }
    const at::Tensor total =
        own.summed(head_loss(context.kernels, hidden, head, own_ids, chunk_loss(context),
                             context.loss_weight, chunk_rows));
    if (!residual.routing.defined()) return {total};
    const at::Tensor balancing =
        summed_balancing_loss(residual.routing, routed_layers_, own.rows(), context);
    accumulate(*counting_once(block_context).engine, kBalancingAccumulator, balancing);
    return {total + balancing * balancing_weight_};
  }

  // It saves the target rows before and after the norm, and their gradient. Its scratch is one
  // chunk's logits and their gradient.
  Cost cost(const PlannedBatch& batch) const override {
    const int64_t chunk =
        std::min(batch.tokens, head_chunk_rows(table_.vocabulary, batch.head_rows));
    const bool compensated = batch.long_sums && table_.trains &&
                             head_gradient_is_compensated(batch.tokens, chunk, batch.element_bytes);
    const int64_t rows = table_.rows.size();
    const int64_t hidden = batch.bytes_of(table_.hidden_size);
    const int64_t chunks = ceil_div(batch.tokens, std::max<int64_t>(chunk, 1));
    const Operations::Matmul matmul{.rows = batch.tokens / std::max<int64_t>(chunks, 1),
                                    .inputs = table_.hidden_size,
                                    .outputs = rows,
                                    .trains = table_.trains,
                                    .repeats = chunks};
    return {
        .saved_bytes = 3 * hidden,
        .scratch_bytes = (chunk * ((softcap_ > 0 ? 2 : 1) * rows + table_.hidden_size) +
                          (compensated ? rows * table_.hidden_size : 0)) *
                         batch.element_bytes,
        .flops = batch.tokens * matmul_flops(rows * table_.hidden_size, table_.trains),
        .all_reduces = {.backward_bytes = table_.tensor_parallel ? hidden : 0},
        .operations = {
            {matmul}, {}, {2 * batch.bytes_of(rows) + 4 * hidden, 5 * hidden, 4 * matmul.repeats}}};
  }

 private:
  static ChunkLoss chunk_loss(const ForwardContext& context) {
    return
        [&context, first = context.own_targets().begin](const Kernels& kernels, LogitChunk chunk) {
          chunk.first_row += first;
          if (context.batch.chunk_loss) return context.batch.chunk_loss(chunk, context);
          if (!context.has_backward) accumulate(context, kArgmaxAccumulator, count_argmax(chunk));
          return cross_entropy(kernels, chunk);
        };
  }

  at::Tensor full_logits(const at::Tensor& hidden, const Head& head,
                         const ForwardContext& context) const {
    at::Tensor logits = head_logits(context.kernels, hidden, head);
    if (!table_.tensor_parallel) return logits;
    return leave_parallel_region(
        at::constant_pad_nd(logits, {table_.rows.begin, table_.vocabulary - table_.rows.end}),
        context.mesh.tensor());
  }

  Norm norm_;
  VocabularyTable table_;
  ParameterList::Handle bias_;
  double softcap_;
  double logit_divisor_;
  double balancing_weight_;
  int64_t routed_layers_;
};

}  // namespace

std::shared_ptr<Block> make_embedding_block(const Blueprint& blueprint) {
  return std::make_shared<EmbeddingBlock>(blueprint);
}

std::shared_ptr<Block> make_head_block(const Blueprint& blueprint) {
  return std::make_shared<HeadBlock>(blueprint);
}

}  // namespace zerotrain
