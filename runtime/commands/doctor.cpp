#include <ATen/ops/full.h>
#include <sys/resource.h>

#include "comm/job/cores.h"
#include "comm/mesh.h"
#include "core/json.h"
#include "device/gpus.h"
#include "device/host_memory.h"
#include "kernels/attention/choice.h"
#include "kernels/kernels.h"
#include "kernels/self_check.h"
#include "zerotrain/commands.h"
#include "zerotrain/process.h"

namespace zerotrain {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

class Findings {
 public:
  // A finding that has a remedy is a warning.
  void add(const std::string& check, const std::string& found, const std::string& remedy = "") {
    rows_.push_back({{"check", check},
                     {"status", remedy.empty() ? "ok" : "warning"},
                     {"found", found},
                     {"remedy", remedy}});
  }

  void attempt(const std::string& check, const std::string& remedy,
               const std::function<std::string()>& run) {
    try {
      add(check, run());
    } catch (const std::exception& error) {
      add(check, Failure::from(error).message, remedy);
      rows_.back()["status"] = "failed";
    }
  }

  const Json& rows() const { return rows_; }

 private:
  Json rows_ = Json::array();
};

void check_gpus(Findings& findings, int gpus) {
  const GpuSurvey survey = survey_gpus();
  if (survey.visible.empty() && gpus == 0) {
    return findings.add("GPUs", survey.obstacle,
                        "Ranks will run on the CPU. For a GPU, install the driver, and start a "
                        "container with --gpus all");
  }
  const char* remedy = cuda_version() ? "Install a driver that is new enough for this CUDA"
                                      : "Build zerotrain with nvcc on PATH";
  findings.add("driver", formatted("{}; CUDA can use {}", survey.driver, counted(gpus, "GPU")),
               gpus == 0 ? remedy : "");
  for (const Gpu& gpu : survey.visible) {
    findings.add(
        "GPU", gpu.describe(),
        gpu.used_bytes > 500 << 20 ? "It is in use; --auto-free-gpus leaves it alone" : "");
  }
}

void check_host(Findings& findings, int gpus) {
  findings.add("backends",
               formatted("shared memory{}{}", built_with_gloo() ? ", Gloo" : "",
                         nccl_version() ? ", NCCL" : ""),
               built_with_gloo()
                   ? ""
                   : "CPU ranks on several hosts need Gloo: install libgloo-dev, and build again");
  const bool bf16 = cpu_computes_in(DType::kBf16);
  findings.add(
      "CPU",
      formatted("{}, {} kernels, {} of RAM available", counted(std::ssize(usable_cores()), "core"),
                best_cpu_kernels().instruction_set, human_bytes(available_host_memory())),
      bf16 || gpus > 0 ? "" : "It has no bf16 instructions, so --dtype fp32 is as fast");
  rlimit locked{};
  ::getrlimit(RLIMIT_MEMLOCK, &locked);
  const bool unlimited = locked.rlim_cur == RLIM_INFINITY;
  findings.add(
      "memlock", unlimited ? "unlimited" : human_bytes(static_cast<int64_t>(locked.rlim_cur)),
      gpus == 0 || locked.rlim_cur >= kGiB ? ""
                                           : "NCCL over InfiniBand needs more: ulimit -l "
                                             "unlimited, or --ulimit memlock=-1 for a container");
  const int64_t shared = free_shared_memory().value_or(0);
  findings.add("/dev/shm", human_bytes(shared) + " free",
               gpus < 2 || shared >= gpus * kNcclSharedBytesARank
                   ? ""
                   : "NCCL may need more: start the container with --shm-size 1g");
}

struct StrictLog final : Log {
  void warning(const std::string& message) override { throw Error("{}", message); }
};

std::string check_attention() {
  const auto gpu = make_cuda_device(0, std::make_shared<Cancellation>());
  StrictLog strict;
  std::vector<std::string> choices;
  for (const DType dtype : {DType::kBf16, DType::kFp16, DType::kFp32}) {
    if (dtype == DType::kBf16 && !gpu->kind().has_bf16) continue;
    const RaggedAttention kernel =
        choose_attention(*gpu, dtype, /*head_size=*/128, /*drops=*/false, strict);
    choices.push_back(formatted("{} in {}", describe_attention(kernel, {}), name_of(dtype)));
  }
  return join(choices);
}

std::string check_kernels(const Kernels& kernels, at::Device device) {
  StrictLog strict;
  const auto families = KernelFamilies::all(/*gpu=*/!device.is_cpu());
  without_faulty_kernels(kernels, families, device, strict);
  return formatted("all {} checks agree with plain LibTorch", kernel_checks(families).size());
}

// The ranks are threads, each with a device of its own.
std::string round_trip(int ranks, Backend backend) {
  const Store server = Store::serve({"127.0.0.1", 0});
  std::vector<std::optional<Failure>> failures(ranks);
  const auto run = [&](int rank) {
    std::optional<Job> job;
    try {
      job.emplace(Membership{.rank = rank,
                             .size = ranks,
                             .master = server.address(),
                             .launcher_serves_store = true,
                             .limits = {30, 60}});
      const auto device = backend == Backend::kNccl ? make_cuda_device(rank, job->cancellation())
                                                    : make_cpu_device();
      Mesh mesh(*job, *device, {.backend = backend});
      const Buffer values(at::full({1 << 18}, rank + 1.0, device->aten()));
      mesh.world().all_reduce(values);
      values.wait();
      if (!values.tensor().cpu().eq(ranks * (ranks + 1) / 2).all().item<bool>())
        throw Error("an all-reduce gave a wrong sum");
    } catch (const std::exception& error) {
      failures[rank] = job ? job->fail(error) : Failure::from(error);
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run, rank);
  }
  for (const std::optional<Failure>& failure : failures) {
    if (failure) throw Error("{}", failure->message);
  }
  return formatted("an all-reduce among {} is right", counted(ranks, "rank"));
}

}  // namespace

std::string doctor() {
  Findings findings;
  findings.attempt("versions", "Install the LibTorch that zerotrain was built with", [] {
    check_libtorch();
    return version();
  });
  const int gpus = cuda_device_count();
  check_gpus(findings, gpus);
  check_host(findings, gpus);
  // These checks come before any other use of LibTorch, which must not be asked about GPUs until
  // one is open.
  if (gpus > 0) {
    findings.attempt("GPU kernels",
                     "A run falls back to a slower kernel by itself. Build for this GPU, with "
                     "-DCMAKE_CUDA_ARCHITECTURES=native",
                     [] {
                       const auto device = make_cuda_device(0, std::make_shared<Cancellation>());
                       return check_kernels(cuda_kernels(), device->aten());
                     });
    findings.attempt("GPU attention",
                     "A run falls back to another kernel by itself. Install a LibTorch that is "
                     "built for this GPU",
                     check_attention);
  }
  findings.attempt("CPU kernels", "Train with --no-fused-kernels",
                   [] { return check_kernels(best_cpu_kernels().fused, at::kCPU); });
  findings.attempt("shared memory", "Train with --backend gloo",
                   [] { return round_trip(2, Backend::kSharedMemory); });
  if (built_with_gloo())
    findings.attempt("Gloo", "Bring the loopback interface up, or set GLOO_SOCKET_IFNAME",
                     [] { return round_trip(2, Backend::kGloo); });
  if (gpus > 1)
    findings.attempt("NCCL", "NCCL_DEBUG=WARN tells more; NCCL_P2P_DISABLE=1 often helps",
                     [&] { return round_trip(gpus, Backend::kNccl); });
  return indented(findings.rows());
}

}  // namespace zerotrain
