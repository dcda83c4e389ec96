#include "kernels/embedding.h"

#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/searchsorted.h>

#include "kernels/autograd.h"

namespace zerotrain {
namespace {

// Each id's gradients are summed into the first of its places in sorted order, and the others stay
// zero. So the sink is rounded once a row, in any order of addition, and no shape depends on the
// data, which would make the host wait for the device.
void add_rows(const at::Tensor& sink, const at::Tensor& ids, const at::Tensor& dy) {
  if (ids.numel() == 0) return;
  const at::Tensor sorted = std::get<0>(ids.sort());
  const at::Tensor sums =
      at::embedding_dense_backward(dy.to(at::kFloat), at::searchsorted(sorted, ids), ids.size(0),
                                   /*padding_idx=*/-1, /*scale_grad_by_freq=*/false);
  sink.index_add_(0, sorted, sums.to(sink.scalar_type()));
}

}  // namespace

at::Tensor look_up_rows(const at::Tensor& table, const at::Tensor& ids, int64_t padding_id) {
  const at::Tensor sink = gradient_sink(table);
  return record({table}, [&]() -> Recorded {
    return {{table.index_select(0, ids)}, [=](const Tensors& gradients) -> Tensors {
              add_rows(sink, ids, gradients[0].masked_fill(ids.eq(padding_id).unsqueeze(1), 0));
              return {};
            }};
  })[0];
}

}  // namespace zerotrain
