// The two ends of a language model. Tensor parallelism gives each rank some of the vocabulary.
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>

#include "kernels/embedding.h"
#include "kernels/head_loss.h"
#include "kernels/linear.h"
#include "kernels/rotary.h"
#include "models/language_blocks.h"
#include "models/tensor_parallel.h"
#include "models/token_batch.h"

namespace zerotrain {
namespace {

// This rank's rows of the embedding or of the head.
struct VocabularyTable {
  VocabularyTable(const Blueprint& blueprint, ParameterList& parameters, const std::string& module)
      : vocabulary(blueprint.architecture.vocabulary), width(blueprint.architecture.width) {
    const Architecture& model = blueprint.architecture;
    std::vector<std::string> names = {module + ".weight"};
    if (model.tied_head) names = {model.names.embedding + ".weight", model.names.head + ".weight"};
    split = blueprint.plan.splits({{names, Split::kColumn}});
    rows = split ? blueprint.plan.share(vocabulary, "vocabulary") : Range{0, vocabulary};
    const Shape shape = {vocabulary, model.width};
    weight =
        parameters.add({.name = names.front(),
                        .shape = {rows.size(), model.width},
                        .pieces = {Slice::of_box(names.front(), shape, Box::along(shape, 0, rows))},
                        .initializer = {.deviation = model.initial_deviation},
                        .replication = split ? Replication{} : blueprint.plan.replicated(),
                        .trainable = blueprint.tuning.trains(names.front())});
  }

  int64_t vocabulary;
  int64_t width;
  bool split;
  Range rows;
  ParameterList::Handle weight;
};

class EmbeddingBlock final : public Block {
 public:
  explicit EmbeddingBlock(const Blueprint& blueprint)
      : table_(blueprint, parameters_, blueprint.architecture.names.embedding),
        padding_id_(blueprint.architecture.padding_id),
        scale_(blueprint.architecture.embedding_scale),
        rotary_(blueprint.architecture.rotary) {
    const Architecture& model = blueprint.architecture;
    if (model.names.positions.empty()) return;
    Parameter positions =
        Parameter::whole(model.names.positions + ".weight", {model.max_positions, model.width},
                         {.deviation = model.initial_deviation});
    blueprint.plan.splits({{{positions.name}, Split::kNone}});
    positions.replication = blueprint.plan.replicated();
    positions.trainable = blueprint.tuning.trains(positions.name);
    positions_ = parameters_.add(std::move(positions));
  }

  std::span<const Parameter> parameters() const override { return parameters_.all(); }

  Tensors forward(const Tensors& weights, const Tensors& inputs,
                  const BlockContext& context) const override {
    const at::Tensor& positions = inputs[kPositions];
    at::Tensor hidden = look_up(table_.weight.in(weights), inputs[kTokenIds], context);
    // As in transformers, the scale is rounded to the model's precision.
    if (scale_ != 1) hidden = hidden * hidden.new_full({}, scale_);
    if (positions_)
      return {hidden + look_up_rows(context.kernels, positions_.in(weights), positions), {}};
    Tensors outputs = {hidden};
    for (const auto& [frequencies, amplitude] : rotary_)
      outputs.push_back(rotary_table(frequencies, amplitude, positions));
    return outputs;
  }

  ActivationBytes activation_bytes(const PlannedBatch& batch) const override {
    const int64_t hidden = batch.tokens * table_.width * batch.element_bytes;
    return {.output = hidden, .scratch = 2 * hidden};
  }

 private:
  at::Tensor look_up(const at::Tensor& table, const at::Tensor& ids,
                     const BlockContext& context) const {
    if (!table_.split) return look_up_rows(context.kernels, table, ids, {padding_id_});
    const int64_t first = table_.rows.begin;
    return leave_split_region(
        look_up_rows(context.kernels, table, ids - first, {padding_id_ - first, /*may_miss=*/true}),
        context.tensor_group);
  }

  ParameterList parameters_;
  VocabularyTable table_;
  ParameterList::Handle positions_;
  int64_t padding_id_;
  double scale_;
  std::vector<Rotary> rotary_;
};

class HeadBlock final : public Block {
 public:
  explicit HeadBlock(const Blueprint& blueprint)
      : norm_(blueprint, parameters_, blueprint.architecture.names.final_norm),
        table_(blueprint, parameters_, blueprint.architecture.names.head),
        cap_(blueprint.architecture.logit_cap) {
    if (!blueprint.architecture.head_bias) return;
    const std::string name = blueprint.architecture.names.head + ".bias";
    const Shape shape = {table_.vocabulary};
    bias_ =
        parameters_.add({.name = name,
                         .shape = {table_.rows.size()},
                         .pieces = {Slice::of_box(name, shape, Box::along(shape, 0, table_.rows))},
                         .replication = table_.split ? Replication{} : blueprint.plan.replicated(),
                         .trainable = blueprint.tuning.trains(name),
                         .bias_or_norm = true});
  }

  std::span<const Parameter> parameters() const override { return parameters_.all(); }

  Tensors forward(const Tensors& weights, const Tensors& inputs,
                  const BlockContext& context) const override {
    const Tensors& targets = context.batch.targets;
    Communicator& group = context.tensor_group;
    // Tokens that predict nothing need no logits.
    at::Tensor hidden =
        norm_(weights, inputs[0].index_select(0, targets[kTargetRows]), {}, context).out;
    if (table_.split) hidden = enter_split_region(hidden, group);
    if (!targets[kTargetIds].defined()) return {whole_logits(hidden, weights, group)};

    GatherParts gather_parts;
    if (table_.split)
      gather_parts = [&](const at::Tensor& part) { return stack_ranks(part, group); };
    const ChunkLoss loss = cross_entropy(context.kernels, gather_parts);
    return {head_loss(hidden, table_.weight.in(weights), bias_.in(weights),
                      targets[kTargetIds] - table_.rows.begin,
                      cap_ > 0 ? with_capped_logits(loss, cap_) : loss, context.loss_weight,
                      head_chunk_rows(table_.vocabulary))};
  }

  // The target rows, normalised or not, and their gradient; a chunk's logits and its gradient.
  ActivationBytes activation_bytes(const PlannedBatch& batch) const override {
    const int64_t chunk = std::min(batch.tokens, head_chunk_rows(table_.vocabulary));
    return {.kept = 3 * batch.tokens * table_.width * batch.element_bytes,
            .scratch = chunk * ((cap_ > 0 ? 2 : 1) * table_.rows.size() + table_.width) *
                       batch.element_bytes};
  }

 private:
  at::Tensor whole_logits(const at::Tensor& hidden, const Tensors& weights,
                          Communicator& group) const {
    at::Tensor logits =
        project({hidden}, table_.weight.in(weights), bias_.in(weights)).to(at::kFloat);
    if (cap_ > 0) logits = (logits / cap_).tanh() * cap_;
    if (!table_.split) return logits;
    return leave_split_region(
        at::constant_pad_nd(logits, {table_.rows.begin, table_.vocabulary - table_.rows.end}),
        group);
  }

  ParameterList parameters_;
  Norm norm_;
  VocabularyTable table_;
  ParameterList::Handle bias_;
  double cap_;
};

}  // namespace

std::shared_ptr<Block> make_embedding_block(const Blueprint& blueprint) {
  return std::make_shared<EmbeddingBlock>(blueprint);
}

std::shared_ptr<Block> make_head_block(const Blueprint& blueprint) {
  return std::make_shared<HeadBlock>(blueprint);
}

}  // namespace zerotrain
