#include "kernels/low_rank.h"

#include "kernels/autograd.h"
#include "kernels/matmul.h"

namespace zerotrain {
namespace {

int64_t adapters_in(const LowRankTerm& term) {
  return term.reduced_columns.size() / term.up.size(1);
}

// Views some columns of a matrix as [adapters, tokens, columns per adapter].
at::Tensor columns_by_adapter(const at::Tensor& matrix, Range columns, int64_t adapters) {
  return matrix.narrow(1, columns.begin, columns.size())
      .unflatten(1, {adapters, columns.size() / adapters})
      .transpose(0, 1);
}

}  // namespace

Reduced project_down(const Kernels& kernels, const ProjectionInput& x, const at::Tensor& weight,
                     const std::vector<Dropout>& dropouts) {
  const bool wants_dx = wants_gradient(x.values);
  const at::Tensor gradient_buffer = gradient_buffer_of(weight);
  const auto input = x.kept_for(gradient_buffer);
  const std::vector<Dropout> parts = dropouts.empty() ? std::vector<Dropout>(1) : dropouts;
  const int64_t count = std::ssize(parts);
  const auto backward = [=](const Tensors& gradients) -> Tensors {
    const Tensors dy = gradients[0].chunk(count, 1);
    const at::Tensor& dx = gradients[1];
    for (int64_t i = 0; i < count; ++i) {
      if (input)
        add_matmul(gradient_buffer.chunk(count)[i], dy[i].t(), drop(kernels, input(), parts[i]));
      if (wants_dx && parts[i]) {
        dx.add_(drop(kernels, matmul_of(dy[i], weight.chunk(count)[i]), parts[i]));
      } else if (wants_dx) {
        add_matmul(dx, dy[i], weight.chunk(count)[i]);
      }
    }
    return {dx};
  };
  const Tensors outputs = record({x.values, weight}, [&]() -> Recorded {
    const at::Tensor reduced = x.values.new_empty({x.values.size(0), weight.size(0)});
    for (int64_t i = 0; i < count; ++i) {
      write_matmul(reduced.chunk(count, 1)[i], drop(kernels, x.values, parts[i]),
                   weight.chunk(count)[i].t());
    }
    return {{reduced, x.values.detach()}, backward};
  });
  return {outputs[0], {wants_dx ? outputs[1] : x.values, x.rebuild, x.fp8}};
}

at::Tensor add_low_rank(const Onto& onto, const at::Tensor& reduced,
                        const std::vector<LowRankTerm>& terms, double scale) {
  Tensors inputs = {onto.sum, reduced};
  Tensors gradient_buffers;
  for (const LowRankTerm& term : terms)
    gradient_buffers.push_back(gradient_buffer_of(inputs.emplace_back(term.up)));
  const auto backward = [=](const Tensors& gradients) -> Tensors {
    const at::Tensor d_reduced = reduced.new_empty(reduced.sizes());
    for (size_t i = 0; i < terms.size(); ++i) {
      const auto& [columns, reduced_columns, up] = terms[i];
      const int64_t count = adapters_in(terms[i]);
      const at::Tensor dy = columns_by_adapter(gradients[0], columns, count);
      // The parts of a fused module have the same reduced values.
      const bool shares = i > 0 && terms[i - 1].reduced_columns.end == reduced_columns.end;
      (shares ? add_matmul : write_matmul)(columns_by_adapter(d_reduced, reduced_columns, count),
                                           dy, up.unflatten(0, {count, -1}), scale);
      if (!gradient_buffers[i].defined()) continue;
      add_matmul(gradient_buffers[i].unflatten(0, {count, -1}), dy.mT(),
                 columns_by_adapter(reduced, reduced_columns, count), scale);
    }
    return {gradients[0], d_reduced};
  };
  return record(inputs, [&]() -> Recorded {
    const bool adds = onto.sum.defined();
    const at::Tensor sum =
        adds ? onto.sum.detach() : reduced.new_empty({reduced.size(0), terms.back().columns.end});
    if (onto.unread) return {{sum}, backward};
    for (const LowRankTerm& term : terms) {
      const int64_t count = adapters_in(term);
      (adds ? add_matmul : write_matmul)(columns_by_adapter(sum, term.columns, count),
                                         columns_by_adapter(reduced, term.reduced_columns, count),
                                         term.up.unflatten(0, {count, -1}).mT(), scale);
    }
    return {{sum}, backward};
  })[0];
}

}  // namespace zerotrain
