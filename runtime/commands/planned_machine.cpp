#include "runtime/commands/planned_machine.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include "comm/job/cores.h"
#include "device/host_memory.h"
#include "runtime/monitor/peak_flops.h"

namespace zerotrain {

PlannedMachine::PlannedMachine(const RunConfig& config) : config_(config) {
  Capacity& capacity =
      free_memory_.capacity = {config.gpu_memory.if_given(), config.host_memory.if_given()};
  const bool on_cpu = *config.device == DeviceChoice::kCpu;
  if (on_cpu) config.gpu.refuse("--device cpu plans for CPU ranks. Give only one of them");
  const bool elsewhere = !on_cpu && (capacity.device || config.gpu.given());
  const int gpus = on_cpu || elsewhere ? 0 : cuda_device_count();
  free_memory_.local_ranks = static_cast<int>(config.nproc.value_or(std::max(gpus, 1)));
  if (config.gpu.given()) {
    const pricing::Hardware& gpu = *pricing::hardware_in(*config.gpu);
    kind_ = {*config.gpu, true, gpu.capability >= 80, gpu.matmul.fp8 > 0};
    capacity.device = capacity.device.value_or(static_cast<int64_t>(gpu.memory.bytes));
  } else if (elsewhere) {
    kind_ = {.name = "GPU", .gpu = true, .has_bf16 = true, .has_fp8 = true};
  } else if (*config.device == DeviceChoice::kCuda && gpus == 0) {
    config.device.reject("no GPU is visible. Name the GPU to plan for, as in --gpu rtx4090");
  } else {
    device_ = gpus > 0 ? make_cuda_device(0, std::make_shared<Cancellation>()) : make_cpu_device();
    kind_ = device_->kind();
    if (gpus > 0) capacity.device = device_->free_bytes() + idle_device_bytes(kind_);
    if (!capacity.host) capacity.host = available_host_memory();
  }
  free_memory_.device_name = kind_.name;
}

int PlannedMachine::ranks() const {
  const int64_t ranks = *config_.nnodes * free_memory_.local_ranks;
  if (ranks > kMostRanks)
    config_.nnodes.reject(formatted("a job has at most {} ranks", kMostRanks));
  return static_cast<int>(ranks);
}

std::optional<pricing::Hardware> PlannedMachine::hardware(pricing::Hardware usual,
                                                          DType dtype) const {
  if (kind_.gpu && pricing::hardware_in(kind_.name) != nullptr) return usual;
  if (!device_) return std::nullopt;
  if (!kind_.gpu) return cpu_rank(dtype);
  const double flops = measure_peak_flops(*device_, dtype);
  usual.attention.forward *=
      flops / (dtype == DType::kFp32 ? usual.matmul.fp32 : usual.matmul.sustained);
  usual.matmul.sustained = usual.matmul.fp32 = flops;
  usual.memory.bandwidth = measure_bandwidth(*device_);
  return usual;
}

// The ranks' threads are measured together, since they share caches and memory.
pricing::Hardware PlannedMachine::cpu_rank(DType dtype) const {
  const int ranks = free_memory_.local_ranks;
  const int64_t cores = std::ssize(usable_cores());
  const int before = at::get_num_threads();
  const auto restore = c10::make_scope_exit([&] { at::set_num_threads(before); });
  at::set_num_threads(static_cast<int>(std::min(cores, ranks * config_.threads.value_or(cores))));
  return pricing::cpu_rank(measure_peak_flops(*device_, dtype) / ranks,
                           measure_bandwidth(*device_) / ranks);
}

}  // namespace zerotrain
