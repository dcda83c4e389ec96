#include "kernels/linear.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>

#include "kernels/array.h"
#include "kernels/autograd.h"
#include "kernels/kernels.h"

namespace zerotrain {
namespace {

using Product = void (*)(const MatrixProduct&);

// Null where LibTorch's is faster: on a GPU, with Intel's matrix units, and in fp32 on a CPU that
// we have no vector code for.
Product own_product_for(const at::Tensor& operand) {
  static const CpuKernels kBest = best_cpu_kernels();
  if (!operand.is_cpu() || dtype_of(operand) == DType::kFp64) return nullptr;
#ifdef __x86_64__
  if (dtype_of(operand) == DType::kBf16 && __builtin_cpu_supports("amx-bf16")) return nullptr;
#else
  if (dtype_of(operand) == DType::kFp32) return nullptr;
#endif
  return kBest.matrix_product;
}

at::Tensor with_a_unit_stride(const at::Tensor& matrix) {
  return matrix.stride(0) == 1 || matrix.stride(1) == 1
             ? matrix
             : matrix.clone(at::MemoryFormat::Contiguous);
}

void multiply_into(Product kernel, const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                   const at::Tensor& bias, bool accumulate) {
  ZEROTRAIN_ASSERT(a.size(1) == b.size(0) && a.dtype() == b.dtype());
  if (out.numel() == 0) return;
  const at::Tensor left = with_a_unit_stride(a);
  const at::Tensor right = with_a_unit_stride(b);
  const auto start_of = [](const at::Tensor& matrix) {
    return Array{matrix.data_ptr(), dtype_of(matrix)};
  };
  kernel({.rows = a.size(0),
          .columns = b.size(1),
          .depth = a.size(1),
          .left = {start_of(left), left.stride(0), left.stride(1)},
          .right = {start_of(right), right.stride(1), right.stride(0)},
          .bias = array_of(bias),
          .out = start_of(out),
          .out_stride = out.stride(0),
          .accumulate = accumulate});
}

at::Tensor columns_of(const at::Tensor& matrix, Range columns) {
  return matrix.narrow(1, columns.begin, columns.size());
}

// What backward calls for the input; null if the weight has no gradient.
std::function<at::Tensor()> input_for(const at::Tensor& weight_sink, const Features& x) {
  if (!weight_sink.defined()) return nullptr;
  return x.rebuild ? x.rebuild : [kept = x.values] { return kept; };
}

}  // namespace

at::Tensor product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  const Product kernel = own_product_for(a);
  if (kernel == nullptr || a.size(1) == 0) return bias.defined() ? at::addmm(bias, a, b) : a.mm(b);
  at::Tensor out = a.new_empty({a.size(0), b.size(1)});
  multiply_into(kernel, out, a, b, bias, /*accumulate=*/false);
  return out;
}

void add_product(const at::Tensor& target, const at::Tensor& a, const at::Tensor& b) {
  if (a.size(1) == 0) return;
  if (const Product kernel = own_product_for(a)) {
    multiply_into(kernel, target, a, b, {}, /*accumulate=*/true);
  } else {
    target.addmm_(a, b);
  }
}

at::Tensor project(const Features& x, const at::Tensor& weight, const at::Tensor& bias,
                   WeightLayout layout) {
  const bool wants_dx = wants_gradient(x.values);
  const at::Tensor weight_sink = gradient_sink(weight);
  const at::Tensor bias_sink = gradient_sink(bias);
  const auto input = input_for(weight_sink, x);
  return record({x.values, weight, bias}, [&]() -> Recorded {
    const at::Tensor in_out = layout == WeightLayout::kInOut ? weight : weight.t();
    return {{product(x.values, in_out, bias)}, [=](const Tensors& gradients) -> Tensors {
              const at::Tensor& dy = gradients[0];
              if (weight_sink.defined() && layout == WeightLayout::kInOut) {
                add_product(weight_sink, input().t(), dy);
              } else if (weight_sink.defined()) {
                add_product(weight_sink, dy.t(), input());
              }
              if (bias_sink.defined()) bias_sink.add_(dy.sum(0));
              return {wants_dx ? product(dy, in_out.t()) : at::Tensor()};
            }};
  })[0];
}

at::Tensor project_dropped(const Kernels& kernels, const Features& x, const at::Tensor& weight,
                           const std::vector<Dropout>& parts) {
  const bool wants_dx = wants_gradient(x.values);
  const at::Tensor sink = gradient_sink(weight);
  const auto input = input_for(sink, x);
  const int64_t count = std::ssize(parts);
  const auto backward = [=](const Tensors& gradients) -> Tensors {
    const Tensors dy = gradients[0].chunk(count, 1);
    at::Tensor dx;
    for (int64_t i = 0; i < count; ++i) {
      if (input) add_product(sink.chunk(count)[i], dy[i].t(), drop(kernels, input(), parts[i]));
      if (!wants_dx) continue;
      const at::Tensor term = drop(kernels, product(dy[i], weight.chunk(count)[i]), parts[i]);
      dx = dx.defined() ? dx.add_(term) : term;
    }
    return {dx};
  };
  return record({x.values, weight}, [&]() -> Recorded {
    Tensors outputs = weight.chunk(count);
    for (int64_t i = 0; i < count; ++i)
      outputs[i] = product(drop(kernels, x.values, parts[i]), outputs[i].t());
    return {{at::cat(outputs, 1)}, backward};
  })[0];
}

at::Tensor add_low_rank(const at::Tensor& y, const at::Tensor& reduced,
                        const std::vector<LowRankTerm>& terms) {
  Tensors inputs = {y, reduced};
  Tensors sinks;
  for (const LowRankTerm& term : terms) {
    inputs.push_back(term.up);
    sinks.push_back(gradient_sink(term.up));
  }
  const auto backward = [=](const Tensors& gradients) -> Tensors {
    const at::Tensor d_reduced = reduced.new_zeros(reduced.sizes());
    for (size_t i = 0; i < terms.size(); ++i) {
      const auto& [columns, reduced_columns, up] = terms[i];
      const at::Tensor dy = columns_of(gradients[0], columns);
      add_product(columns_of(d_reduced, reduced_columns), dy, up);
      if (sinks[i].defined()) add_product(sinks[i], dy.t(), columns_of(reduced, reduced_columns));
    }
    return {gradients[0], d_reduced};
  };
  return record(inputs, [&]() -> Recorded {
    const at::Tensor sum = y.detach();
    for (const auto& [columns, reduced_columns, up] : terms)
      add_product(columns_of(sum, columns), columns_of(reduced, reduced_columns), up.t());
    return {{sum}, backward};
  })[0];
}

}  // namespace zerotrain
