#include "models/parallel/collectives.h"

#include <numeric>

#include "kernels/autograd.h"

namespace zerotrain {
namespace {

at::Tensor summed(const at::Tensor& term, Communicator& group) {
  at::Tensor sum = term.detach().contiguous();
  group.all_reduce(Buffer(sum));
  return sum;
}

}  // namespace

at::Tensor enter_parallel_region(const at::Tensor& x, Communicator& group) {
  return record({x}, [&]() -> Recorded {
    return {{x.detach()}, [&group](const Tensors& gradients) -> Tensors {
              return {summed(gradients[0], group)};
            }};
  })[0];
}

at::Tensor leave_parallel_region(const at::Tensor& term, Communicator& group) {
  return record({term}, [&]() -> Recorded {
    return {{summed(term, group)}, [](const Tensors& gradients) { return gradients; }};
  })[0];
}

at::Tensor stack_ranks(const at::Tensor& part, Communicator& group) {
  Shape shape = part.sizes().vec();
  shape.insert(shape.begin(), group.size());
  at::Tensor all = part.new_empty(shape);
  group.all_gather(Buffer(all), Buffer(part));
  return all;
}

at::Tensor exchange_rows(const at::Tensor& rows, const RowCounts& to, const RowCounts& from,
                         Communicator& group) {
  Shape shape = rows.sizes().vec();
  shape[0] = std::reduce(from.begin(), from.end());
  at::Tensor received = rows.new_empty(shape);
  group.all_to_all(Buffer(received), from, Buffer(rows.detach().contiguous()), to);
  return received;
}

}  // namespace zerotrain
