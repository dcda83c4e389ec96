// Our matmul beside LibTorch's, in turn, on one thread. The shapes are those of a step of
// SmolLM2-135M on 1,024 tokens, and the weights come from memory, not from a cache.
#include "kernels/matmul.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>

#include <iostream>

#include "core/text.h"
#include "device/timeline.h"
#include "zerotrain/process.h"

namespace zerotrain {
namespace {

struct Weight {
  const char* name;
  int64_t outputs, inputs, tokens;
};

void compare(const Weight& shape, at::ScalarType type) {
  const int64_t copies = ceil_div(int64_t{1} << 25, shape.outputs * shape.inputs);
  const at::Tensor weights = at::empty({copies, shape.outputs, shape.inputs}, type).fill_(0.01);
  const at::Tensor x = at::randn({shape.tokens, shape.inputs}, type);
  const at::Tensor dy = at::randn({shape.tokens, shape.outputs}, type);
  const std::array<std::function<void(const at::Tensor&)>, 6> matmuls = {
      [&](const at::Tensor& w) { matmul_of(x, w.t()); },
      [&](const at::Tensor& w) { x.mm(w.t()); },
      [&](const at::Tensor& w) { matmul_of(dy, w); },
      [&](const at::Tensor& w) { dy.mm(w); },
      [&](const at::Tensor& w) { add_matmul(w, dy.t(), x); },
      [&](const at::Tensor& w) { w.addmm_(dy.t(), x); }};
  std::array<std::vector<double>, matmuls.size()> times;
  for (size_t turn = 0; turn < matmuls.size() * (copies > 2 ? 15 : 3); ++turn) {
    const double start = seconds_now();
    matmuls[turn % matmuls.size()](weights[static_cast<int64_t>(turn) % copies]);
    times[turn % matmuls.size()].push_back(seconds_now() - start);
  }
  std::string row = formatted("| {} | {} |", name_of(dtype_of(x)), shape.name);
  for (size_t i = 0; i < times.size(); ++i) {
    std::ranges::sort(times[i]);
    const double rate = 2e-9 * static_cast<double>(shape.outputs * shape.inputs * shape.tokens) /
                        times[i][times[i].size() / 2];
    row += formatted(" {:.0f}{}", rate, i % 2 == 0 ? "," : " |");
  }
  std::cout << row << '\n';
}

}  // namespace
}  // namespace zerotrain

int main() {
  zerotrain::use_tensor_arena();
  at::set_num_threads(1);
  std::cout << "| GFLOP/s, ours and LibTorch's | | forward | input's gradient | weight's gradient "
               "|\n|---|---|---|---|---|\n";
  for (const at::ScalarType type : {at::kBFloat16, at::kFloat}) {
    for (const zerotrain::Weight& shape : {zerotrain::Weight{"q, k and v", 960, 576, 1024},
                                           {"attention output", 576, 576, 1024},
                                           {"gate and up", 3072, 576, 1024},
                                           {"down", 576, 1536, 1024},
                                           {"head", 49152, 576, 512}})
      zerotrain::compare(shape, type);
  }
}
