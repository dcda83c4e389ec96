#include "models/parallel/collectives.h"

#include "comm/communicator.h"
#include "kernels/autograd.h"

namespace zerotrain {
namespace {

at::Tensor summed(const at::Tensor& term, Communicator& group) {
  at::Tensor sum = term.detach().contiguous();
  group.all_reduce(Buffer(sum));
  return sum;
}

}  // namespace

at::Tensor enter_tensor_parallel_region(const at::Tensor& x, Communicator& group) {
  return record({x}, [&]() -> Recorded {
    return {{x.detach()}, [&group](const Tensors& gradients) -> Tensors {
              return {summed(gradients[0], group)};
            }};
  })[0];
}

at::Tensor leave_tensor_parallel_region(const at::Tensor& term, Communicator& group) {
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

}  // namespace zerotrain
