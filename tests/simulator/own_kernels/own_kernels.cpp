// Each kernel lists its arrays here, so that races and bytes are known without running it. An array
// that is left out keeps its device address, and the kernel faults on it.
#include "tests/simulator/own_kernels/own_kernels.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "kernels/cuda/kernels.cu"  // NOLINT(bugprone-suspicious-include)
#include "tests/simulator/clock/compiled_kernels.h"
#include "tests/simulator/clock/timeline.h"
#include "tests/simulator/gpu/memory.h"
#include "tests/simulator/gpu/work.h"
#include "tests/simulator/own_kernels/grouped_matmul.h"

namespace simulator {
namespace {

using namespace zerotrain;

enum Mode : uint8_t { kReads = 1, kWrites = 2, kUpdates = kReads | kWrites };

// Notes each array's region, and points the array at its bytes.
struct Operands {
  Operands() { regions.reserve(8); }

  // `reached` is for a kernel that leaves most of the elements alone.
  void add(Mode mode, Array& array, int64_t count, std::optional<int64_t> reached = {}) {
    note(mode, array.data, size_of(array.dtype), count, reached.value_or(count));
  }

  template <class Element>
  void add(Mode mode, Element*& data, int64_t count) {
    note(mode, data, sizeof(Element), count, count);
  }

  template <class Pointer>
  void note(Mode mode, Pointer& data, int64_t element_bytes, int64_t count, int64_t reached) {
    if (data == nullptr) return;
    regions.push_back({data, static_cast<size_t>(count * element_bytes), mode != kReads});
    moved_bytes += (mode == kUpdates ? 2 : 1) * reached * element_bytes;
    data = static_cast<Pointer>(bytes_at(data));
  }

  std::vector<Region> regions;
  int64_t moved_bytes = 0;
  int64_t matmul_flops = 0;
};

void list(Operands& all, OptimizerUpdate& op) {
  all.add(kReads, op.gradient, op.count);
  all.add(kUpdates, op.master, op.count);
  for (Array* moment : {&op.first_moment, &op.second_moment})
    all.add(kUpdates, *moment, op.has_8bit_moments ? moment_words(op.count) : op.count);
  all.add(kWrites, op.weights, op.count);
}

void list(Operands& all, Accumulate& op) {
  all.add(kUpdates, op.sum, op.count);
  all.add(op.compensated ? kUpdates : kReads, op.term, op.count);
}

void list(Operands& all, DropElements& op) {
  all.add(kReads, op.mask.row_keys, op.rows);
  all.add(kReads, op.x, op.rows * op.columns);
  all.add(kWrites, op.out, op.rows * op.columns);
}

void list(Operands& all, SumSquares& op) {
  all.add(kReads, op.values, op.count);
  all.add(kUpdates, op.total, 1);
}

void list(Operands& all, LogSumExp& op) {
  all.add(op.writes_gradient ? kUpdates : kReads, op.logits, op.rows * op.columns);
  all.add(kReads, op.targets, op.rows);
  all.add(kWrites, op.log_sum_exps, op.rows);
  all.add(kWrites, op.target_logits, op.rows);
}

void list(Operands& all, SoftmaxGradient& op) {
  all.add(kUpdates, op.logits, op.rows * op.columns);
  all.add(kReads, op.targets, op.rows);
  all.add(kReads, op.log_sum_exps, op.rows);
  all.add(kReads, op.row_scales, op.rows);
}

void list(Operands& all, Divergence& op) {
  const auto extent = [&](int64_t stride) { return (op.rows - 1) * stride + op.columns; };
  all.add(op.writes_gradient ? kUpdates : kReads, op.student, extent(op.student_stride));
  all.add(kReads, op.teacher, extent(op.teacher_stride));
  all.add(kReads, op.student_log_sum_exps, op.rows);
  all.add(kReads, op.teacher_log_sum_exps, op.rows);
  all.add(op.sums_are_given ? kReads : kWrites, op.sums, op.rows);
}

void list(Operands& all, NormForward& op) {
  const int64_t count = op.norm.rows * op.norm.columns;
  for (Array* vector : {&op.norm.weight, &op.bias}) all.add(kReads, *vector, op.norm.columns);
  for (Array* input : {&op.x, &op.addend}) all.add(kReads, *input, count);
  for (Array* output : {&op.sum, &op.out, &op.sum_again}) all.add(kWrites, *output, count);
}

void list(Operands& all, NormBackward& op) {
  const int64_t count = op.norm.rows * op.norm.columns;
  const int64_t slices = (op.norm.rows + op.slice_rows - 1) / op.slice_rows;
  all.add(kReads, op.norm.weight, op.norm.columns);
  for (Array* input : {&op.sum, &op.d_out, &op.d_sum}) all.add(kReads, *input, count);
  all.add(kWrites, op.d_x, count);
  for (Array* sums : {&op.d_weight_slices, &op.d_bias_slices})
    all.add(kWrites, *sums, slices * op.norm.columns);
}

void list(Operands& all, AddRows& op) {
  all.add(kReads, op.terms, op.rows * op.columns);
  all.add(kUpdates, op.sum, op.columns);
}

// The elements of the queries and the keys, and of `value_heads` more heads.
int64_t elements_of(const HeadPreparation& op, int64_t value_heads) {
  return op.tokens * (op.heads + op.kv_heads + value_heads) * op.head_size;
}

void list(Operands& all, HeadPreparation& op, int64_t value_heads) {
  for (Array* table : {&op.cosines, &op.sines}) all.add(kReads, *table, op.tokens * op.frequencies);
  for (Array* weight : {&op.query_weight, &op.key_weight}) all.add(kReads, *weight, op.head_size);
  all.add(kReads, op.x, elements_of(op, op.kv_heads), elements_of(op, value_heads));
}

void list(Operands& all, HeadsForward& op) {
  const int64_t value_heads = op.out.data == op.heads.x.data ? 0 : op.heads.kv_heads;
  list(all, op.heads, value_heads);
  all.add(kWrites, op.out, elements_of(op.heads, op.heads.kv_heads),
          elements_of(op.heads, value_heads));
}

void list(Operands& all, HeadsBackward& backward) {
  const HeadPreparation& op = backward.heads;
  list(all, backward.heads, 0);
  for (const auto& [part, heads] : {std::pair(&backward.d_queries, op.heads),
                                    {&backward.d_keys, op.kv_heads},
                                    {&backward.d_values, op.kv_heads}}) {
    all.add(kReads, part->array, (op.tokens - 1) * part->token_stride + heads * op.head_size,
            op.tokens * heads * op.head_size);
  }
  all.add(kWrites, backward.d_x, elements_of(op, op.kv_heads));
  const int64_t slices = (op.tokens + backward.slice_tokens - 1) / backward.slice_tokens;
  all.add(kUpdates, backward.d_query_weight_slices, slices * op.heads * op.head_size);
  all.add(kUpdates, backward.d_key_weight_slices, slices * op.kv_heads * op.head_size);
}

void list(Operands& all, ActivationForward& op, Mode of_out = kWrites) {
  all.add(kReads, op.x, op.rows * op.columns * (op.gated ? 2 : 1));
  all.add(of_out, op.out, op.rows * op.columns);
}

void list(Operands& all, ActivationBackward& op) {
  list(all, op.forward, kReads);
  all.add(kWrites, op.d_x, op.forward.rows * op.forward.columns * (op.forward.gated ? 2 : 1));
}

void list(Operands& all, Fp8Output& out, int64_t rows, int64_t columns) {
  all.add(kWrites, out.codes, rows * columns);
  all.add(kWrites, out.scales, rows);
}

void list(Operands& all, QuantizeRows& op) {
  all.add(kReads, op.x, op.rows * op.columns);
  list(all, op.out, op.rows, op.columns);
}

void list(Operands& all, NormToFp8& op) {
  list(all, op.forward);
  list(all, op.out, op.forward.norm.rows, op.forward.norm.columns);
}

void list(Operands& all, ActivationToFp8& op) {
  list(all, op.forward);
  list(all, op.out, op.forward.rows, op.forward.columns);
}

void list(Operands& all, ActivationBackwardToFp8& op) {
  list(all, op.forward, kReads);
  list(all, op.d_x, op.forward.rows, 2 * op.forward.columns);
}

void list(Operands& all, TransposeFp8& op) {
  all.add(kReads, op.codes, op.rows * op.columns);
  all.add(kReads, op.scales, op.rows);
  all.add(kReads, op.greatest, 1);
  list(all, op.out, op.columns, (op.rows + kFp8Alignment - 1) / kFp8Alignment * kFp8Alignment);
}

void list(Operands& all, EmbeddingBackward& op) {
  all.add(kReads, op.sorted_ids, op.tokens);
  all.add(kReads, op.order, op.tokens);
  all.add(kReads, op.d_out, op.tokens * op.embedding_size);
  all.add(kUpdates, op.d_table, op.rows * op.embedding_size,
          std::min(op.rows, op.tokens) * op.embedding_size);
}

void list(Operands& all, ExpandNf4& op) {
  all.add(kReads, op.packed, op.parts * op.part_words);
  all.add(kWrites, op.out, op.parts * op.part_size);
}

void list(Operands& all, AttentionWeights& op, Mode of_log_sum_exps = kWrites) {
  all.add(kReads, op.positions, op.queries);
  all.add(kReads, op.dropout.row_keys, op.queries);
  all.add(kReads, op.dots, op.queries * op.heads * op.keys);
  all.add(kWrites, op.weights, op.queries * op.heads * op.keys);
  all.add(of_log_sum_exps, op.log_sum_exps, op.queries * op.heads);
}

void list(Operands& all, AttentionWeightsBackward& op) {
  const int64_t rows = op.forward.queries * op.forward.heads;
  list(all, op.forward, kReads);
  for (Array* heads : {&op.out, &op.d_out}) all.add(kReads, *heads, rows * op.head_size);
  all.add(kReads, op.d_weights, rows * op.forward.keys);
  all.add(kWrites, op.d_scores, rows * op.forward.keys);
}

void list(Operands& all, Routing& op, Mode of_routed_tokens = kWrites) {
  all.add(kReads, op.logits, op.tokens * op.experts);
  all.add(of_routed_tokens, op.ids, op.tokens * op.top_k);
  all.add(of_routed_tokens, op.weights, op.tokens * op.top_k);
}

void list(Operands& all, RoutingBackward& op) {
  list(all, op.forward, kReads);
  all.add(kReads, op.d_weights, op.forward.tokens * op.forward.top_k);
  all.add(kWrites, op.d_logits, op.forward.tokens * op.forward.experts);
}

void list(Operands& all, cuda::CountRoutedTokens& count) {
  SortRoutedTokens& op = count.sort;
  all.add(kReads, op.ids, op.routed_tokens);
  all.add(kWrites, op.scratch, cuda::segments_of(op) * op.experts);
}

void list(Operands& all, SortRoutedTokens& op) {
  all.add(kReads, op.ids, op.routed_tokens);
  all.add(kReads, op.scratch, cuda::segments_of(op) * op.experts);
  all.add(kWrites, op.places, op.routed_tokens);
  all.add(kWrites, op.order, op.rows);
  all.add(kWrites, op.ends, op.experts);
  all.add(kWrites, op.counts, op.experts);
}

void list(Operands& all, FindRanks& op) {
  all.add(kReads, op.ids, op.tokens * op.top_k);
  all.add(kWrites, op.destinations, op.tokens * op.ranks);
  all.add(kWrites, op.counts, op.segments * op.ranks * 2);
}

void list(Operands& all, RoutedRows& op, Mode of_tokens, Mode of_routed_tokens) {
  all.add(kReads, op.places, op.tokens * op.top_k);
  all.add(of_tokens, op.of_tokens, op.tokens * op.hidden_size);
  all.add(of_routed_tokens, op.of_routed_tokens, op.rows * op.hidden_size);
}

void list(Operands& all, SpreadRows& op) { list(all, op.rows, kReads, kWrites); }

void list(Operands& all, ActivateRouted& op, Mode of_out = kWrites) {
  list(all, op.activation, of_out);
  all.add(kReads, op.order, op.activation.rows);
  all.add(kReads, op.weights, op.routed_tokens);
}

void list(Operands& all, ActivateRoutedBackward& op) {
  const ActivationForward& activation = op.forward.activation;
  list(all, op.forward, kReads);
  all.add(kWrites, op.d_x, (activation.gated ? 2 : 1) * activation.rows * activation.columns);
  all.add(kWrites, op.d_weights, op.forward.routed_tokens);
}

void list(Operands& all, CombineRows& op) {
  list(all, op.rows, op.adds ? kUpdates : kWrites, kReads);
}

void list(Operands& all, AddExpertTerms& op) {
  all.add(kReads, op.counts, op.experts);
  all.add(kReads, op.terms, op.experts * op.columns);
  all.add(op.adds ? kUpdates : kWrites, op.sums, op.experts * op.columns);
}

void list(Operands& all, ShortConvolution& op, Mode of_out = kWrites) {
  all.add(kReads, op.positions, op.tokens);
  all.add(kReads, op.weight, op.kernel_size * op.channels);
  all.add(kReads, op.x, (op.tokens - 1) * op.x_stride + op.channels, op.tokens * op.channels);
  all.add(kReads, op.d_out, op.tokens * op.channels);
  all.add(kReads, op.bias, op.channels);
  all.add(of_out, op.out, op.tokens * op.channels);
}

void list(Operands& all, ShortConvolutionBackward& op) {
  list(all, op.forward, kReads);
  all.add(kWrites, op.d_x, op.forward.tokens * op.forward.channels);
  all.add(kWrites, op.d_weight_slices,
          cuda::slices_of(op) * op.forward.kernel_size * op.forward.channels);
}

void list(Operands& all, GatedNorm& op, Mode of_out = kWrites) {
  const int64_t count = op.norm.rows * op.norm.columns;
  const int64_t span = (op.norm.rows / op.heads - 1) * op.gate.token_stride;
  all.add(kReads, op.norm.weight, (op.gates_first ? op.heads : 1) * op.norm.columns);
  all.add(kReads, op.x, count);
  all.add(kReads, op.gate.array, span + op.heads * op.norm.columns, count);
  all.add(of_out, op.out, count);
}

void list(Operands& all, GatedNormBackward& op) {
  const Normalization& norm = op.forward.norm;
  list(all, op.forward, kReads);
  for (Array* gradient : {&op.d_x, &op.d_gate})
    all.add(kWrites, *gradient, norm.rows * norm.columns);
  all.add(kWrites, op.d_weight_slices, cuda::slices_of(op) * norm.columns);
}

// The elements in the delta rule's arrays.
struct DeltaSizes {
  explicit DeltaSizes(const DeltaRule& op)
      : scalars(op.tokens * op.value_heads),
        rows(scalars * kDeltaHead),
        queries_and_keys(op.tokens * 2 * op.key_heads * kDeltaHead),
        qkv(queries_and_keys + rows),
        factors(op.chunks * op.value_heads * kChunkTokens),
        squares(factors * kChunkTokens),
        states(op.chunks * op.value_heads * kDeltaHead * kDeltaHead) {}

  // Of so many matmuls with the state, and so many within a chunk.
  int64_t flops(int with_state, int within_chunk) const {
    return 2 * factors * kDeltaHead * (with_state * kDeltaHead + within_chunk * kChunkTokens);
  }

  int64_t scalars, rows, queries_and_keys, qkv, factors, squares, states;
};

void list_prepared(Operands& all, DeltaRule& op, Mode mode) {
  const DeltaSizes sizes(op);
  all.add(mode, op.factors, sizes.factors);
  for (Array* squares : {&op.inverses, &op.scores}) all.add(mode, *squares, sizes.squares);
}

void list_preparation(Operands& all, DeltaRule& op) {
  const DeltaSizes sizes(op);
  all.add(kReads, op.positions, op.tokens);
  all.add(kReads, op.qkv, sizes.qkv, sizes.queries_and_keys);
  for (auto* scalars : {&op.log_decays, &op.strength_logits})
    all.add(kReads, *scalars, sizes.scalars);
  list_prepared(all, op, kWrites);
  all.matmul_flops = sizes.flops(0, 3);
}

void list(Operands& all, DeltaRule& op) {
  const DeltaSizes sizes(op);
  list_prepared(all, op, kReads);
  all.add(kReads, op.qkv, sizes.qkv);
  all.add(kReads, op.first_state, sizes.states / op.chunks);
  all.add(kWrites, op.last_state, sizes.states / op.chunks);
  all.add(kWrites, op.states, sizes.states);
  for (Array* rows : {&op.written, &op.out}) all.add(kWrites, *rows, sizes.rows);
  all.matmul_flops = sizes.flops(3, 2);
}

void list(Operands& all, DeltaRuleBackward& op) {
  const DeltaSizes sizes(op.forward);
  list_prepared(all, op.forward, kReads);
  all.add(kReads, op.forward.qkv, sizes.qkv, sizes.queries_and_keys);
  all.add(kReads, op.forward.out, sizes.rows);
  all.add(kWrites, op.d_states, sizes.states);
  all.add(kWrites, op.d_residuals, sizes.rows);
  all.add(kWrites, op.d_qkv, sizes.qkv, sizes.rows);
  all.matmul_flops = sizes.flops(3, 2);
}

void list_gradients(Operands& all, DeltaRuleBackward& op) {
  const DeltaSizes sizes(op.forward);
  all.add(kReads, op.forward.factors, sizes.factors);
  all.add(kReads, op.forward.qkv, sizes.qkv, sizes.queries_and_keys);
  for (Array* rows : {&op.forward.out, &op.forward.written, &op.d_residuals})
    all.add(kReads, *rows, sizes.rows);
  for (Array* states : {&op.forward.states, &op.d_states}) all.add(kReads, *states, sizes.states);
  all.add(kUpdates, op.d_qkv, sizes.qkv, sizes.queries_and_keys);
  for (float** scalars : {&op.d_log_decays, &op.d_strength_logits})
    all.add(kWrites, *scalars, sizes.scalars);
  all.matmul_flops = sizes.flops(3, 6);
}

// The elements in the arrays of Mamba-2's kernels.
struct MambaSizes {
  explicit MambaSizes(const MambaScan& op)
      : scalars(op.tokens * op.value_heads),
        rows(scalars * kMambaValue),
        keys(op.tokens * op.key_heads * kMambaKey),
        qkv(2 * keys + rows),
        states(op.chunks * op.value_heads * kMambaKey * kMambaValue),
        group(op.value_heads / op.key_heads) {}

  // Of so many matmuls with the state and within a chunk for each value head, and so many for each
  // key head.
  int64_t flops(int with_state, int within_chunk, int of_key_head) const {
    return states * kChunkTokens * (2 * with_state + within_chunk) +
           2 * states / group * kChunkTokens * of_key_head;
  }

  int64_t scalars, rows, keys, qkv, states, group;
};

// `moved` is how much of `qkv` the kernel reads.
void list_inputs(Operands& all, MambaScan& op, int64_t moved) {
  const MambaSizes sizes(op);
  all.add(kReads, op.positions, op.tokens);
  all.add(kReads, op.qkv, sizes.qkv, moved);
  for (auto* scalars : {&op.log_decays, &op.strengths}) all.add(kReads, *scalars, sizes.scalars);
  all.add(kReads, op.skips, op.value_heads);
}

void list_states(Operands& all, MambaScan& op) {
  const MambaSizes sizes(op);
  list_inputs(all, op, sizes.keys + sizes.rows);
  all.add(kReads, op.first_state, sizes.states / op.chunks);
  all.add(kWrites, op.last_state, sizes.states / op.chunks);
  all.add(kWrites, op.states, sizes.states);
  all.matmul_flops = sizes.flops(1, 0, 0);
}

void list(Operands& all, MambaScan& op, Mode of_out = kWrites) {
  const MambaSizes sizes(op);
  list_inputs(all, op, sizes.qkv);
  all.add(kReads, op.states, sizes.states);
  all.add(of_out, op.out, sizes.rows);
  all.matmul_flops = sizes.flops(1, 1, 1);
}

void list_state_gradients(Operands& all, MambaScanBackward& op) {
  const MambaSizes sizes(op.forward);
  list_inputs(all, op.forward, sizes.keys);
  all.add(kReads, op.forward.out, sizes.rows);
  all.add(kWrites, op.d_states, sizes.states);
  all.matmul_flops = sizes.flops(1, 0, 0);
}

void list(Operands& all, MambaScanBackward& op) {
  const MambaSizes sizes(op.forward);
  list(all, op.forward, kReads);
  all.add(kReads, op.d_states, sizes.states);
  all.add(kWrites, op.d_qkv, sizes.qkv);
  for (float** scalars : {&op.d_log_decays, &op.d_strengths})
    all.add(kWrites, *scalars, sizes.scalars);
  all.add(kWrites, op.d_skips, op.forward.chunks * op.forward.value_heads);
  all.matmul_flops = sizes.flops(3, 2, 3);
}

void list(Operands& all, InvertTriangles& op) {
  all.add(kReads, op.triangles, op.count * op.size * op.size);
  all.add(kWrites, op.out, op.count * op.size * op.size);
}

// The clock must follow the real positions, since they say how many keys there are.
void list_splits(Operands& all, PagedAttention& op) {
  all.add(kReads, op.positions, op.tokens);
  all.regions.back().steers = true;
  int64_t keys = 0;
  for (int64_t token = 0; token < op.tokens; ++token)
    keys += std::min(op.positions[token] + 1, op.scores.window);
  const int64_t row = 2 * op.kv_heads * op.head_size;
  const int64_t width = op.heads * op.head_size;
  all.add(kReads, op.first_pages, op.tokens);
  all.add(kReads, op.pages, op.page_count);
  all.add(kReads, op.queries.array, (op.tokens - 1) * op.queries.token_stride + width,
          op.tokens * width);
  all.add(kReads, op.cache, op.cache_rows * row, keys * row);
  all.add(kWrites, op.split_outs, op.tokens * op.splits * width);
  all.add(kWrites, op.split_log_sum_exps, op.tokens * op.splits * op.heads);
}

void list(Operands& all, PagedAttention& op) {
  all.add(kReads, op.sinks, op.heads);
  all.add(kReads, op.split_outs, op.tokens * op.splits * op.heads * op.head_size);
  all.add(kReads, op.split_log_sum_exps, op.tokens * op.splits * op.heads);
  all.add(kWrites, op.out, op.tokens * op.heads * op.head_size);
}

void list(Operands& all, RecurrentStep& op) {
  const int64_t values = op.value_heads * op.value_size;
  all.add(kReads, op.qkv, op.sequences * (2 * op.key_heads * op.key_size + values));
  for (auto* scalars : {&op.log_decays, &op.strengths})
    all.add(kReads, *scalars, op.sequences * op.value_heads);
  all.add(kReads, op.skips, op.value_heads);
  all.add(kReads, op.slots, op.sequences);
  all.add(kUpdates, op.states, op.slot_count * values * op.key_size,
          op.sequences * values * op.key_size);
  all.add(kWrites, op.out, op.sequences * values);
}

// A row is read for its best score, and for the race. Top-p adds at least two passes.
void list(Operands& all, SampleTokens& op) {
  const int64_t count = op.rows * op.columns;
  all.add(kReads, op.scores, count, (op.top_p < 1 ? 4 : 2) * count);
  all.add(kReads, op.floors, op.rows);
  all.add(kReads, op.keys, op.rows);
  all.add(kWrites, op.tokens, op.rows);
}

// What a kernel does when the arithmetic is skipped, as far as the host can tell.
template <class Op>
void without_values(const Op& /*op*/, bool /*computed*/) {}

// Skipped work leaves the logits zero, and every token would choose the same experts. A trained
// router spreads them evenly, and does not give one token neighbouring experts.
void without_values(const Routing& op, bool computed) {
  const auto* logits = static_cast<const char*>(op.logits.data);
  const int64_t bytes = op.tokens * op.experts * size_of(op.logits.dtype);
  if (computed && std::count(logits, logits + bytes, 0) < bytes) return;
  for (int64_t token = 0; token < op.tokens; ++token) {
    for (int64_t k = 0; k < op.top_k; ++k)
      op.ids[token * op.top_k + k] = (token + k * op.experts / op.top_k) % op.experts;
  }
}

// The host may read how many tokens each expert got. Ids that came from another rank may have no
// values, and the rows are then taken to be even.
void without_values(const SortRoutedTokens& op, bool computed) {
  if (!computed) cuda::sort_routed_tokens(op);
  if (op.ends[op.experts - 1] == op.rows) return;
  for (int64_t expert = 0; expert < op.experts; ++expert)
    op.ends[expert] = static_cast<int32_t>(op.rows * (expert + 1) / op.experts);
  for (int64_t i = 0; i < op.routed_tokens; ++i) op.places[i] = i < op.rows ? i : kElsewhere;
  std::iota(op.order, op.order + op.rows, 0);
}

void without_values(const FindRanks& op, bool computed) {
  if (!computed) cuda::find_ranks(op);
}

using Launch = std::function<void(Work, const KernelLaunch&)>;

// `run` is the kernel's own launcher. Here it chooses a grid for blocks of one thread.
template <class Op>
Launch launch_of(
    void (*run)(const Op&),
    void (*list_arrays)(Operands&, Op&) = [](Operands& all, Op& op) { list(all, op); }) {
  return [=](Work work, const KernelLaunch& launch) {
    Op op = *static_cast<const Op*>(launch.arguments[0]);
    Operands operands;
    list_arrays(operands, op);
    work.count(Count::kKernelLaunches);
    work.count(Count::kOtherBytes, operands.moved_bytes);
    work.count(Count::kGemmFlops, operands.matmul_flops);
    if (const pricing::Hardware* gpu = timed_hardware())
      charge_for(work, describe_launch(launch, operands.regions, operands.moved_bytes, *gpu));
    const bool computes = work.touch(operands.regions);
    if (computes) run(op);
    if (!Machine::current().specification().values) without_values(op, computes);
  };
}

#define KERNEL(name, ...) \
  {"zerotrain::cuda::" #name "_kernel", launch_of(cuda::name __VA_OPT__(, ) __VA_ARGS__)}

struct OwnKernels : std::map<std::string_view, Launch> {
  OwnKernels()
      : map{KERNEL(optimizer_update),
            KERNEL(update_in_8_bits),
            KERNEL(accumulate),
            KERNEL(drop_elements),
            KERNEL(sum_squares),
            KERNEL(log_sum_exp),
            KERNEL(softmax_gradient),
            KERNEL(divergence),
            KERNEL(norm_forward),
            KERNEL(norm_backward),
            KERNEL(add_rows),
            KERNEL(heads_forward),
            KERNEL(heads_backward),
            KERNEL(activation_forward),
            KERNEL(activation_backward),
            KERNEL(quantize_rows),
            KERNEL(norm_to_fp8),
            KERNEL(activation_to_fp8),
            KERNEL(activation_backward_to_fp8),
            KERNEL(transpose_fp8),
            KERNEL(embedding_backward),
            KERNEL(expand_nf4),
            KERNEL(attention_weights),
            KERNEL(attention_weights_backward),
            KERNEL(route),
            KERNEL(route_backward),
            KERNEL(count_routed_tokens),
            KERNEL(place_routed_tokens),
            KERNEL(find_ranks),
            KERNEL(spread_rows),
            KERNEL(activate_routed),
            KERNEL(activate_routed_backward),
            KERNEL(combine_rows),
            KERNEL(add_expert_terms),
            {"zerotrain::cuda::grouped_matmul_kernel", launch_grouped_matmul},
            KERNEL(convolve),
            KERNEL(convolve_backward),
            KERNEL(gated_norm),
            KERNEL(gated_norm_backward),
            KERNEL(delta_preparation, list_preparation),
            KERNEL(delta_scan),
            KERNEL(delta_backward_scan),
            KERNEL(delta_gradients, list_gradients),
            KERNEL(mamba_states, list_states),
            KERNEL(mamba_outputs),
            KERNEL(mamba_state_gradients, list_state_gradients),
            KERNEL(mamba_gradients),
            KERNEL(invert_triangles),
            KERNEL(attend_splits, list_splits),
            KERNEL(join_splits),
            KERNEL(recurrent_step),
            KERNEL(sample_tokens)} {}
};

}  // namespace

bool launch_own_kernel(std::string_view name, const KernelLaunch& launch, Stream* stream) {
  if (name.starts_with("void "))
    name.remove_prefix(5);  // only a template's name has its result type
  const auto found = the<OwnKernels>().find(name.substr(0, name.find_first_of("<(")));
  if (found == the<OwnKernels>().end()) return false;
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it views a whole literal
  found->second(Work(stream, found->first.data()), launch);
  return true;
}

}  // namespace simulator
