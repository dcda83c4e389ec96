// The linear modules of a layer, with their adapters.
#pragma once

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
    // If false, it is never quantised, and gets an adapter only if a target is its full name.
    bool is_tunable = true;
  };

  Linear() = default;
  Linear(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec);

  // A row-parallel projection all-reduces its result, unless that is unread.
  at::Tensor operator()(const Tensors& weights, const ProjectionInput& x,
                        const ForwardContext& context, const Onto& onto = {}) const;
  bool can_add_in_place() const {
    return !row_parallel_ && matmuls_.size() == 1 && !matmuls_[0].bias;
  }

  // Whether backward needs the input.
  bool saves_input() const { return saves_input_; }
  bool drops() const { return !adapter_dropouts_.empty(); }
  // The sum of the adapters' ranks: how many more values each token saves for backward.
  int64_t total_adapter_rank() const { return total_adapter_rank_; }
  // The FLOPs of forward and backward, including the adapters'.
  int64_t flops_per_token() const { return flops_per_token_; }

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

  void add_matmul(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec);
  void add_adapters(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec);
  Reduced reduce(const Tensors& weights, const ProjectionInput& x,
                 const ForwardContext& context) const;
  at::Tensor adapted(const Onto& onto, const at::Tensor& reduced, const Tensors& weights) const;

  WeightLayout layout_ = WeightLayout::kOutIn;
  bool row_parallel_ = false;
  bool saves_input_ = false;
  bool adapts_all_outputs_ = false;
  std::vector<MatmulWeights> matmuls_;
  std::vector<Adapter> adapters_;
  ParameterList::Handle lora_a_;               // all the adapters' A matrices, stacked
  std::vector<DropoutSite> adapter_dropouts_;  // one for each A matrix, or none
  double adapter_scale_ = 1;
  int64_t total_adapter_rank_ = 0;
  int64_t flops_per_token_ = 0;
};

}  // namespace zerotrain
