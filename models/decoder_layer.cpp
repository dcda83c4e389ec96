// A decoder layer: a list of sublayers, each between its norms, that add to the residual stream.
#include <ATen/TensorOperators.h>
#include <c10/core/GradMode.h>

#include "kernels/autograd.h"
#include "models/sublayers/sublayer.h"

namespace zerotrain {
namespace {

// How many values of each token the layers up to this one pass on, besides the hidden states.
int64_t values_passed_on(const Architecture& model, int64_t layer) {
  const std::vector<SublayerTraits> so_far = model.traits(layer + 1);
  int64_t values =
      std::ranges::any_of(so_far, &SublayerTraits::reads_embeddings) ? model.hidden_size : 0;
  for (const SublayerTraits& sublayer : so_far) values += sublayer.passed_on;
  return values;
}

class DecoderLayer final : public LanguageBlock {
 public:
  DecoderLayer(const Blueprint& blueprint, const LayerSpec& spec, int64_t layer)
      : hidden_size_(blueprint.architecture.hidden_size),
        passed_on_(values_passed_on(blueprint.architecture, layer)),
        uses_fp8_(blueprint.tuning.uses_fp8()),
        branches_(spec.sublayers.size()) {
    const SublayerSite site{blueprint, parameters_, layer};
    const auto norm = [&](const std::string& module) {
      return norm_in_layer(blueprint, parameters_, layer, module);
    };
    for (size_t i = 0; i < branches_.size(); ++i)
      branches_[i].input_norm = norm(spec.sublayers[i].input_norm);
    for (size_t i = 0; i < branches_.size(); ++i)
      branches_[i].output_norm = norm(spec.sublayers[i].output_norm);
    for (size_t i = 0; i < branches_.size(); ++i) {
      branches_[i].parallel = spec.sublayers[i].parallel;
      branches_[i].output_factor = spec.sublayers[i].output_factor;
      branches_[i].sublayer = std::visit(
          [&](const auto& kind) { return make_sublayer(kind, site); }, spec.sublayers[i].kind);
      branches_[i].cached.begin = std::ssize(cached_);
      std::ranges::move(branches_[i].sublayer->cached_tensors(), std::back_inserter(cached_));
      branches_[i].cached.end = std::ssize(cached_);
    }
    if (spec.output_scale.empty()) return;
    Parameter scale = Parameter::whole(site.prefix() + spec.output_scale, {1}, {.mean = 1});
    scale.replication = blueprint.plan.replicated();
    scale.trainable = !blueprint.tuning.freezes_some();
    scale.constant = true;
    output_scale_ = parameters_.add(std::move(scale));
  }

  Tensors forward(const Tensors& weights, const Tensors& inputs,
                  const BlockContext& block_context) const override {
    const ForwardContext context(block_context);
    Residual residual = Residual::from(inputs);
    const std::span<const at::Tensor> cache =
        context.cached != nullptr ? context.batch.cache->at(this) : std::span<const at::Tensor>();
    ResidualStream stream{.input = {.sum = residual.hidden}};
    for (const Branch& branch : branches_) {
      if (runs_in_chunks(branch, context.recompute_block, residual.hidden.size(0),
                         residual.hidden.is_cuda())) {
        run_in_chunks(branch, stream, weights, context);
      } else {
        run(branch, stream, weights, residual,
            cache.empty() ? cache : cache.subspan(branch.cached.begin, branch.cached.size()),
            context);
      }
    }
    residual.hidden = settled(stream, weights, context);
    if (output_scale_) residual.hidden = residual.hidden * output_scale_.in(weights).detach();
    return residual.as_outputs();
  }

  Cost cost(const PlannedBatch& batch) const override {
    const int64_t hidden = batch.bytes_of(hidden_size_);
    // What is passed on is counted as if it were copied, as it is on its way to the host.
    Cost total{.output_bytes = hidden + (batch.recompute_block ? batch.bytes_of(passed_on_) : 0),
               .is_recomputed = true};
    int64_t scratch = 0;
    int64_t waiting_norms = 0;  // a sublayer's output norm runs together with the next sublayer
    for (const Branch& branch : branches_) {
      Cost own = branch.sublayer->cost(batch);
      own.ample_tokens = branch.sublayer->ample_tokens(batch.gpu);
      int64_t norm_inputs = std::exchange(waiting_norms, branch.output_norm ? 1 : 0);
      // The first norm reads the layer's own input, which the planner counts.
      if (branch.input_norm && !branch.parallel && &branch != &branches_.front()) ++norm_inputs;
      if (runs_in_chunks(branch, batch.recompute_block, batch.tokens, batch.gpu)) {
        PlannedBatch chunk = batch;
        chunk.tokens = branch.sublayer->chunk_tokens(batch.tokens, batch.gpu);
        const Cost of_chunk = branch.sublayer->cost(chunk);
        norm_inputs += std::exchange(waiting_norms, 0);
        own.saved_bytes = hidden;
        own.scratch_bytes = chunk.bytes_of((norm_inputs + 1) * hidden_size_) +
                            of_chunk.saved_bytes + of_chunk.scratch_bytes;
      } else {
        total.saved_bytes += norm_inputs * hidden;
      }
      if (skips_result_if_recomputed(branch)) {
        own.all_reduces.unread_bytes = own.all_reduces.forward_bytes;
      } else {
        own.expert_exchanges.unread_bytes = 0;
        for (Operations::Matmul& matmul : own.operations.matmuls) matmul.unread = false;
      }
      // An input norm also adds the waiting result to the stream.
      const int64_t norms = (branch.input_norm ? 2 : 1) + (branch.output_norm ? 1 : 0) +
                            (branch.output_factor != 1 ? 1 : 0);
      own.operations.add(Operations::Elementwise{2 * norms * hidden, 2 * norms * hidden, norms});
      // A sublayer has released what it saved before the backward of an earlier one starts.
      scratch = std::max(own.scratch_bytes, scratch - own.saved_bytes);
      total.add(own);
    }
    total.saved_bytes += waiting_norms * hidden;
    total.scratch_bytes = 3 * hidden + scratch + fp8_scratch_bytes(parameters(), batch.tokens);
    return total;
  }

  std::vector<CachedTensor> cached_tensors() const override { return cached_; }

 private:
  struct Branch {
    std::optional<Norm> input_norm;
    std::unique_ptr<Sublayer> sublayer;
    std::optional<Norm> output_norm;
    double output_factor = 1;
    bool parallel = false;
    Range cached;  // its part of the layer's cached tensors
  };

  // The residual stream between two sublayers. A sublayer's result waits beside it, so that the
  // next input norm can add it in the same kernel.
  struct ResidualStream {
    Normalized input;              // the last sublayer's input; `input.sum` is the stream
    const Norm* norm = nullptr;    // the norm that made `input`
    Tensors results;               // results not yet added; several after parallel sublayers
    const Branch* last = nullptr;  // set while the last result awaits this branch's norm and factor
  };

  static bool runs_in_chunks(const Branch& branch, bool recomputes, int64_t tokens, bool gpu) {
    return recomputes && branch.sublayer->chunk_tokens(tokens, gpu) < tokens &&
           branch.sublayer->is_token_wise();
  }

  // Backward recomputes a block only for its graph, so the values of the last result are not read.
  bool is_result_unread(const Branch& branch, const ForwardContext& context) const {
    return context.is_recomputing && &branch == &branches_.back();
  }

  // An output norm's backward reads the result.
  bool skips_result_if_recomputed(const Branch& branch) const {
    return &branch == &branches_.back() && !branch.output_norm &&
           branch.sublayer->can_skip_result();
  }

  // Adds the waiting results to the stream, except the first `left` of them.
  static at::Tensor settled(ResidualStream& stream, const Tensors& weights,
                            const ForwardContext& context, size_t left = 0) {
    if (const Branch* last = std::exchange(stream.last, nullptr)) {
      at::Tensor& result = stream.results.back();
      result = normalized_if(last->output_norm, weights, result, context);
      if (last->output_factor != 1) result = result * last->output_factor;
    }
    for (; stream.results.size() > left; stream.results.pop_back())
      stream.input.sum = stream.input.sum + stream.results.back();
    return stream.input.sum;
  }

  void run(const Branch& branch, ResidualStream& stream, const Tensors& weights, Residual& shared,
           std::span<const at::Tensor> cache, const ForwardContext& context) const {
    const size_t left = branch.parallel ? stream.results.size() : branch.input_norm ? 1 : 0;
    const at::Tensor hidden = settled(stream, weights, context, left);
    const bool adds_in_norm = !branch.parallel && !stream.results.empty();
    // Only a sum that the norm has just made may be changed in place.
    const bool in_place = adds_in_norm && !branch.output_norm && branch.output_factor == 1 &&
                          branch.sublayer->can_add_in_place();
    if (branch.input_norm) {
      const at::Tensor addend = adds_in_norm ? std::exchange(stream.results, {})[0] : at::Tensor();
      stream.input = (*branch.input_norm)(weights, hidden, {addend, in_place}, context,
                                          uses_fp8_ && context.has_backward);
      stream.norm = &*branch.input_norm;
    } else if (!branch.parallel) {
      stream.input = {.out = hidden, .sum = hidden};
      stream.norm = nullptr;
    }

    const ProjectionInput normalized =
        stream.norm != nullptr ? stream.norm->as_projection_input(stream.input, weights, context)
                               : ProjectionInput{stream.input.out};
    const Onto onto{in_place ? stream.input.sum : at::Tensor(),
                    context.is_recomputing && skips_result_if_recomputed(branch)};
    at::Tensor result =
        (*branch.sublayer)(weights, {normalized, stream.input.sum, shared, cache, onto}, context);
    if (in_place) {
      stream.input.sum = std::move(result);
    } else {
      stream.results.push_back(std::move(result));
      stream.last = &branch;
    }
  }

  // Each chunk is recomputed once more in backward, so only one chunk's activations exist at a
  // time.
  void run_in_chunks(const Branch& branch, ResidualStream& stream, const Tensors& weights,
                     const ForwardContext& context) const {
    const bool shares_norm = branch.parallel && !branch.input_norm;
    Tensors inputs = {stream.input.sum, shares_norm ? stream.input.out : at::Tensor()};
    std::ranges::copy(stream.results, std::back_inserter(inputs));
    const int64_t tokens = inputs[0].size(0);
    const std::vector<Range> chunks =
        ranges_of_length(tokens, branch.sublayer->chunk_tokens(tokens, inputs[0].is_cuda()));
    const auto run_chunk = [this, &branch, weights, context, chunks, norm = stream.norm,
                            last = stream.last](const Tensors& own, size_t index) {
      ForwardContext of_chunk = context;
      of_chunk.batch = context.batch.slice(chunks[index]);
      of_chunk.is_recomputing = c10::GradMode::is_enabled();
      if (context.is_recomputing) of_chunk.accumulators.reset();
      ResidualStream chunk{
          {own[1], own[0], own[0].detach()}, norm, {own.begin() + 2, own.end()}, last};
      Residual unused;
      run(branch, chunk, weights, unused, {}, of_chunk);
      return settled(chunk, weights, of_chunk);
    };
    const at::Tensor sum = recomputed_in_chunks(
        inputs, {run_chunk, weights, chunks, is_result_unread(branch, context)});
    stream = {.input = {.sum = sum}};
  }

  int64_t hidden_size_;
  int64_t passed_on_;
  bool uses_fp8_;
  std::vector<Branch> branches_;
  std::vector<CachedTensor> cached_;
  ParameterList::Handle output_scale_;
};

}  // namespace

std::shared_ptr<Block> make_decoder_layer(const Blueprint& blueprint, int64_t index) {
  return std::make_shared<DecoderLayer>(blueprint, blueprint.architecture.layers.at(index), index);
}

}  // namespace zerotrain
