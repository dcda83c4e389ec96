#include "engine/kernel_choice.h"

#include <set>

#include "kernels/experts/grouped_check.h"
#include "kernels/experts/grouped_matmul.h"
#include "kernels/fp8/reference_ops.h"
#include "kernels/kernels.h"
#include "kernels/self_check.h"
#include "kernels/weight_gradient.h"

namespace zerotrain {
namespace {

// cuDNN must beat flash attention by this factor, since the trial is short and flash attention
// needs no execution plan for each new shape.
constexpr double kWorthwhileGain = 1.03;

// Ranks may have different GPUs, and only one rank prints. So every rank collects the warnings of
// all ranks.
struct SharedWarnings : Log {
  void warning(const std::string& message) override { lines += message + '\n'; }

  void tell(Job& job, Log& log) const {
    std::set<std::string> told = {""};
    for (const std::string& of_rank : job.exchange(lines)) {
      for (const std::string& line : split(of_rank, '\n')) {
        if (told.insert(line).second) log.warning(line);
      }
    }
  }

  std::string lines;
};

// Returns the objection of the first rank that has one; empty if no rank has.
std::string first_objection(const std::string& own, Job& job) {
  for (const std::string& reason : job.exchange(own)) {
    if (!reason.empty()) return reason;
  }
  return {};
}

// Returns why the ranks should not use cuDNN attention; empty if they can. Every rank checks the
// results, but only the first rank's timing counts. Building all the plans takes long, so it comes
// last.
std::string objection_to_cudnn(const AttentionOptions& attention, const Device& gpu, DType dtype,
                               RaggedAttention ragged, Job& job, Log& log) {
  const auto reported = [&](const std::optional<std::string>& fault) {
    if (fault && !attention.forced) log.warning("attention cannot use cuDNN here: " + *fault);
    return fault.value_or("");
  };
  const auto after_trial = [&]() -> std::string {
    if (attention.choice == AttentionChoice::kFlash) return "flash is chosen";
    if (const auto reason = outside_cudnns_range(attention, ragged)) return *reason;
    const CudnnTrial trial = try_cudnn(attention, gpu, dtype);
    if (trial.fault) return reported(trial.fault);
    const bool is_timed = job.rank() == 0 && attention.choice == AttentionChoice::kFaster;
    return is_timed && trial.gain < kWorthwhileGain ? "it is no faster" : "";
  };
  if (std::string objection = first_objection(after_trial(), job); !objection.empty())
    return objection;
  return first_objection(reported(fault_of_padded_cudnn(attention, gpu, dtype)), job);
}

std::string describe_use(const CudnnLengths& cudnn) {
  if (cudnn.equal > 0) return "where all samples have " + counted(cudnn.equal, "token");
  return formatted("for sequences of {} to {} tokens", cudnn.shortest, cudnn.longest);
}

void choose_attention_kernels(Kernels& kernels, const AttentionOptions& attention,
                              const Device& gpu, DType dtype, Job& job, Log& log) {
  SharedWarnings warnings;
  const RaggedAttention ragged =
      choose_attention(gpu, dtype, attention.head_size, attention.drops, warnings);
  kernels.ragged_attention[static_cast<size_t>(dtype)] = ragged;
  if (attention.widest_head > kWidestFlashHead) {
    kernels.wide_attention =
        choose_attention(gpu, dtype, attention.widest_head, attention.drops, warnings);
  }
  const std::string objection = objection_to_cudnn(attention, gpu, dtype, ragged, job, warnings);
  warnings.tell(job, log);
  std::string described = describe_attention(ragged, attention);
  if (attention.widest_head > std::max(attention.head_size, kWidestFlashHead)) {
    described += formatted(", and for a head size of {}, {}", attention.widest_head,
                           describe_attention(kernels.wide_attention, {}));
  }
  if (objection.empty()) {
    kernels.cudnn = lengths_for_cudnn(attention);
    return log.note(formatted("attention uses cuDNN {}, and otherwise {}",
                              describe_use(kernels.cudnn), described));
  }
  if (attention.forced && attention.choice == AttentionChoice::kCudnn)
    throw InputError("--attention cudnn cannot be had, since {}; give --attention auto", objection);
  if (attention.forced && ragged != RaggedAttention::kFlash)
    throw InputError("--attention flash cannot be had on this {} in {}; give --attention auto",
                     gpu.kind().name, name_of(dtype));
  log.note("attention uses " + described);
}

// Except in bf16 on compute capability 9 or 10, LibTorch's grouped matmul is itself a loop. There
// it uses instructions that our CUTLASS kernel does not have, so it comes first.
GroupedKernel choose_grouped_matmul(const Kernels& kernels, const EngineOptions& options,
                                    const Device& gpu, Log& log) {
  const int major = gpu.kind().major_capability;
  const DType dtype = options.zero.dtype;
  const auto works = [&](GroupedKernel kernel, std::string_view owner) {
    const auto fault =
        fault_in([&] { return fault_in_grouped_matmul(kernel, kernels, gpu.aten(), dtype); });
    if (fault)
      log.warning(formatted("the experts cannot use {}'s grouped matmul here: {}", owner, *fault));
    return !fault;
  };
  if (dtype == DType::kBf16 && (major == 9 || major == 10) &&
      works(GroupedKernel::kLibTorch, "LibTorch"))
    return GroupedKernel::kLibTorch;
  if (has_cutlass() && options.fused_kernels && size_of(dtype) == 2 && major >= 8 &&
      works(GroupedKernel::kCutlass, "CUTLASS"))
    return GroupedKernel::kCutlass;
  return GroupedKernel::kNone;
}

std::string describe_grouped_matmul(GroupedKernel kernel) {
  if (kernel != GroupedKernel::kNone) {
    return formatted("each layer's experts are multiplied in one launch, by {}",
                     kernel == GroupedKernel::kCutlass ? "CUTLASS" : "LibTorch");
  }
  return formatted("the experts are multiplied one by one; one launch needs {}",
                   has_cutlass() ? "bf16 or fp16, and compute capability 8.0 or higher"
                                 : "a build with CUTLASS, or bf16 on compute capability 9 or 10");
}

// In fp16, the loss scale relies on each pass's gradient overflowing in its own 16 bits.
bool chooses_pass_sums(const ZeroOptions& zero, const Device& gpu, Log& log) {
  if (zero.dtype != DType::kBf16 || !zero.training) return false;
  const std::optional<std::string> fault = fault_of_pass_sums(gpu.aten());
  if (fault) log.warning("the matmuls cannot accumulate the gradients here: " + *fault);
  return !fault;
}

void check_fp8_matmul(const Kernels& kernels, const Device& gpu, Job& job) {
  const std::string fault =
      first_objection(fault_of_fp8_matmul(kernels, gpu.aten()).value_or(""), job);
  if (!fault.empty())
    throw InputError("--fp8 cannot use LibTorch's FP8 matmul here: {}. Leave the flag out", fault);
}

}  // namespace

Kernels choose_kernels(const EngineOptions& options, const Device& device, Job& job, Log& log) {
  SharedWarnings warnings;
  const KernelFamilies families = options.kernel_families;
  Kernels kernels =
      options.fused_kernels ? kernels_for(device, families, warnings) : reference_kernels();
  if (!device.kind().gpu) {
    if (options.attention.forced)
      throw InputError("--attention is for GPUs; give --attention auto");
    return kernels;
  }
  if (families.fp8) check_fp8_matmul(kernels, device, job);
  kernels.pass_sums = chooses_pass_sums(options.zero, device, warnings);
  if (families.experts) {
    kernels.grouped_matmul = choose_grouped_matmul(kernels, options, device, warnings);
    log.note(describe_grouped_matmul(kernels.grouped_matmul));
  }
  warnings.tell(job, log);
  if (options.attention.head_size > 0)
    choose_attention_kernels(kernels, options.attention, device, options.zero.dtype, job, log);
  return kernels;
}

}  // namespace zerotrain
