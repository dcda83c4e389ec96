// LibTorch's grouped matmul. As on a GPU, what no group covers is left unwritten.
#include "tests/simulator/machine.h"
#include "tests/simulator/operators/call.h"

namespace simulator {

void grouped_matmul(const Call& call) {
  const at::Tensor a = call.tensor("self").to(at::kFloat);
  const at::Tensor b = call.tensor("mat2").to(at::kFloat);
  const at::Tensor ends = call.tensor("offs");
  const at::Tensor& out = call.results[0].toTensor();
  if (a.dim() != 2) fault("_grouped_mm is not simulated for a stack of left operands");
  out.fill_(NAN);
  int64_t begin = 0;
  for (int64_t group = 0; group < ends.numel(); ++group) {
    const int64_t end = ends.const_data_ptr<int32_t>()[group];
    if (end < begin || end > a.size(b.dim() == 3 ? 0 : 1))
      fault("_grouped_mm is given a group from ", begin, " to ", end);
    if (b.dim() == 3) {
      out.slice(0, begin, end).copy_(a.slice(0, begin, end).mm(b[group]));
    } else if (end > begin) {
      out[group].copy_(a.slice(1, begin, end).mm(b.slice(0, begin, end)));
    }
    begin = end;
  }
}

}  // namespace simulator
