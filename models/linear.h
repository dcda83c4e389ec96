// The linear modules of a layer, with their adapters.
#pragma once

#include "kernels/fp8/projection.h"
#include "kernels/low_rank.h"
#include "models/block_parts.h"

namespace zerotrain {

// Some of the outputs of one of the model's linear modules.
struct Projection {
  std::string module;
  int64_t module_outputs = 0;
  Range outputs;
  Replication replication;
};

// Projections of one input, with their outputs side by side. Adjacent projections share one matmul
// if they are replicated alike and train alike.
class Linear {
 public:
  struct Spec {
    std::vector<Projection> projections;
    int64_t module_inputs = 0;
    Range inputs;  // this rank's; fewer than all of them if it is row-parallel
    bool bias = false;
    double deviation = 0;
    bool tensor_parallel = false;  // row-parallel or column-parallel
    // If false, it is never quantised or in FP8, and gets an adapter only if a target is its full
    // name.
    bool is_tunable = true;
    bool takes_adapter = true;
  };

  Linear() = default;
  Linear(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec);

  // A row-parallel projection all-reduces its result, unless that is unread.
  at::Tensor operator()(const Tensors& weights, const ProjectionInput& x,
                        const ForwardContext& context, const Onto& onto = {},
                        const Fp8Gradient& gradient = nullptr) const;
  bool can_add_in_place() const { return !row_parallel_ && !fp8_ && is_one_matmul(); }
  // Whether this call reads its input, and its output's gradient, only in FP8.
  bool reads_only_fp8(const ProjectionInput& x, const ForwardContext& context) const {
    return runs_in_fp8(x, context) && is_one_matmul() && adapters_.empty();
  }

  // Whether backward needs the input, in the model's dtype.
  bool saves_input() const { return saves_input_; }
  // What backward keeps of each token's input in FP8, counted in bf16 values.
  int64_t values_saved_in_fp8() const { return values_saved_in_fp8_; }
  bool drops() const { return !adapter_dropouts_.empty(); }
  // The sum of the adapters' ranks: how many more values each token saves for backward.
  int64_t total_adapter_rank() const { return total_adapter_rank_; }
  // The FLOPs of forward and backward, including the adapters'.
  int64_t flops_per_token() const { return flops_per_token_; }
  // Its matmuls, including the adapters'. Those that a caller can leave unread are marked so.
  const std::vector<Operations::Matmul>& operations() const { return operations_; }

 private:
  struct MatmulWeights {
    ParameterList::Handle weight;
    ParameterList::Handle bias;
  };
  // One LoRA adapter, or adjacent adapters of the same size, which share a kernel launch.
  struct Adapter {
    Range columns;
    Range reduced_columns;
    ParameterList::Handle lora_b;
  };

  bool is_one_matmul() const { return matmuls_.size() == 1 && !matmuls_[0].bias; }
  // Evaluation stays in bf16, so that its loss is the exported model's.
  bool runs_in_fp8(const ProjectionInput& x, const ForwardContext& context) const {
    return fp8_ && context.has_backward && x.values.size(0) > 0;
  }
  void add_matmul(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec);
  void add_adapters(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec);
  Reduced reduce(const Tensors& weights, const ProjectionInput& x,
                 const ForwardContext& context) const;
  at::Tensor adapted(const Onto& onto, const at::Tensor& reduced, const Tensors& weights) const;

  WeightLayout layout_ = WeightLayout::kOutIn;
  bool row_parallel_ = false;
  bool fp8_ = false;
  bool saves_input_ = false;
  int64_t values_saved_in_fp8_ = 0;
  bool adapts_all_outputs_ = false;
  std::vector<MatmulWeights> matmuls_;
  std::vector<Adapter> adapters_;
  ParameterList::Handle lora_a_;               // all the adapters' A matrices, stacked
  std::vector<DropoutSite> adapter_dropouts_;  // one for each A matrix, or none
  double adapter_scale_ = 1;
  int64_t total_adapter_rank_ = 0;
  int64_t flops_per_token_ = 0;
  std::vector<Operations::Matmul> operations_;
};

// The most that a block's FP8 matmuls add to its temporaries.
int64_t fp8_scratch_bytes(std::span<const Parameter> parameters, int64_t tokens);

}  // namespace zerotrain
