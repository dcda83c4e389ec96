#include "kernels/embedding.h"

#include "kernels/array.h"
#include "kernels/autograd.h"

namespace zerotrain {
namespace {

at::Tensor rows_or_zeros(const at::Tensor& table, const at::Tensor& ids) {
  const at::Tensor held = ids.clamp(0, table.size(0) - 1);
  return table.index_select(0, held).masked_fill_(held.ne(ids).unsqueeze(1), 0);
}

}  // namespace

at::Tensor look_up_rows(const Kernels& kernels, const at::Tensor& table, const at::Tensor& ids,
                        LookUp options) {
  const at::Tensor gradient_buffer = gradient_buffer_of(table);
  const auto backward = [=](const Tensors& gradients) -> Tensors {
    const at::Tensor d_out = gradients[0].contiguous();
    const auto [sorted, order] = ids.sort(/*stable=*/true, 0, /*descending=*/false);
    kernels.embedding_backward({.tokens = ids.size(0),
                                .embedding_size = gradient_buffer.size(1),
                                .rows = gradient_buffer.size(0),
                                .padding_id = options.padding_id,
                                .sorted_ids = sorted.data_ptr<int64_t>(),
                                .order = order.data_ptr<int64_t>(),
                                .d_out = array_of(d_out),
                                .d_table = array_of(gradient_buffer)});
    return {};
  };
  return record({table}, [&]() -> Recorded {
    return {{options.may_miss ? rows_or_zeros(table, ids) : table.index_select(0, ids)}, backward};
  })[0];
}

}  // namespace zerotrain
