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

// Projections of one input, with their outputs side by side. Neighbours that are treated alike are
// one GEMM.
class Linear {
 public:
  struct Spec {
    std::vector<Projection> projections;
    int64_t module_inputs = 0;
    Range inputs;  // fewer than all of them in a row split
    bool bias = false;
    double deviation = 0;
    bool split = false;      // by rows or by columns
    bool is_tunable = true;  // otherwise it has an adapter only by name, and is never in 4 bits
  };

  Linear() = default;
  Linear(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec);

  // A row split returns the sum over the ranks.
  at::Tensor operator()(const Tensors& weights, const Features& x, const ForwardContext& context,
                        const Onto& onto = {}) const;
  bool can_add_in_place() const {
    return !row_split_ && products_.size() == 1 && !products_[0].bias;
  }

  // Whether backward needs the input.
  bool keeps_input() const { return keeps_input_; }
  bool drops() const { return !adapter_dropouts_.empty(); }
  // The features a token that the adapters keep besides.
  int64_t adapter_features() const { return adapter_features_; }
  // Of forward and backward, with the adapters.
  int64_t flops_per_token() const { return flops_per_token_; }

 private:
  struct Product {
    ParameterList::Handle weight;
    ParameterList::Handle bias;
  };
  // Or neighbouring ones of the same size, which are one launch.
  struct Adapter {
    Range columns;
    Range reduced_columns;
    ParameterList::Handle up;
  };

  void add_matmul(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec);
  void add_adapters(const Blueprint& blueprint, ParameterList& parameters, const Spec& spec);
  Reduced reduce(const Tensors& weights, const Features& x, const ForwardContext& context) const;
  at::Tensor adapted(const at::Tensor& y, const at::Tensor& reduced, const Tensors& weights) const;

  WeightLayout layout_ = WeightLayout::kOutIn;
  bool row_split_ = false;
  bool keeps_input_ = false;
  std::vector<Product> products_;
  std::vector<Adapter> adapters_;
  ParameterList::Handle down_;                 // of all the adapters, one below the other
  std::vector<DropoutSite> adapter_dropouts_;  // one for each of those, or none
  double adapter_scale_ = 1;
  int64_t adapter_features_ = 0;
  int64_t flops_per_token_ = 0;
};

}  // namespace zerotrain
