

#include "command.h"
#include "table.h"

namespace zerotrain::cli {
namespace {

// The flags that `bench` passes on to `train` unchanged.
constexpr std::array kTrainFlags = {"device",          "threads",    "backend",        "share-gpus",
                                    "dtype",           "fp8",        "optimizer-bits", "recompute",
                                    "recompute-level", "peak-tflops"};

BenchRequest request_of(const Invocation& invocation) {
  BenchRequest request{.settings = invocation.settings()};
  std::erase_if(request.settings.flags,
                [](const auto& flag) { return std::ranges::count(kTrainFlags, flag.first) == 0; });
  if (invocation.has("shape")) request.shape = invocation.text("shape");
  if (invocation.has("offload")) request.offloads = invocation.words("offload");
  request.ranks = invocation.numbers("nproc", 1, 4096, {});
  request.stages = invocation.numbers("stages", 0, 3, request.stages);
  request.tensor_sizes = invocation.numbers("tp", 1, 4096, request.tensor_sizes);
  for (const auto& [name, value] : {std::pair("micro-batch", &request.micro_batch),
                                    {"grad-accum", &request.accumulation},
                                    {"seq-len", &request.length},
                                    {"steps", &request.steps}})
    *value = invocation.number(name, 1, *value);
  return request;
}

std::string results_table(const Json& results) {
  std::vector<std::vector<std::string>> rows = {
      {"stage", "ranks", "TP", "offload", "tokens/s", "MFU", "peak memory", "scaling"}};
  for (const Json& result : results) {
    auto& row = rows.emplace_back(std::vector{result["stage"].dump(), result["ranks"].dump(),
                                              result["tensor_parallel"].dump(),
                                              result["offload"].get<std::string>()});
    const auto percent = [&](const char* key) {
      return formatted("{:.0f}%", 100 * result[key].get<double>());
    };
    if (result["fits"] == true) {
      row.insert(row.end(),
                 {formatted("{:.0f}", result["tokens_per_s"].get<double>()), percent("mfu"),
                  human_bytes(result["peak_memory_bytes"]), percent("scaling")});
    } else {
      row.insert(row.end(), {"-", "-", "does not fit", "-"});
    }
  }
  return format_table(rows);
}

int run_bench(const Invocation& invocation) {
  LaunchConsole console;
  const BenchRequest request = request_of(invocation);
  const Json results =
      Json::parse(bench(request, std::filesystem::read_symlink("/proc/self/exe"), console));
  if (invocation.has("json")) {
    console.result(Json{
        {"shape", request.shape},
        {"micro_batch", request.micro_batch},
        {"grad_accum", request.accumulation},
        {"seq_len", request.length},
        {"results",
         results}}.dump(2));
  } else {
    console.result(results_table(results));
  }
  return 0;
}

}  // namespace

Command bench_command() {
  Command command{
      "bench",
      "Measure training speed and memory with random weights, over several configurations",
      {{"--shape", "NAME|MODEL",
        formatted("The model size: {} (default 135m), or a model's folder or hub name",
                  join(bench_preset_names()))},
       {"--stages", "N...", "The ZeRO stages to measure (default 3)"},
       {"--nproc", "N...",
        "The numbers of ranks to measure (default: one for each visible GPU, else 1)"},
       {"--tp", "N...", "The tensor-parallel sizes to measure (default 1)"},
       {"--offload", join(bench_offload_names(), "|") + "...",
        "The offload modes to measure: none (the default), the optimizer state to RAM (optimizer), "
        "the weights to RAM too (all), or both to disk (nvme)"},
       {"--micro-batch", "N", "The micro-batch size on each rank (default 1)"},
       {"--grad-accum", "N", "The number of micro-batches in an optimizer step (default 1)"},
       {"--seq-len", "N", "The number of tokens in a sample (default 1024)"},
       {"--steps", "N",
        "The number of timed steps, after two warm-up steps. Their median is reported (default 5)"},
       {"--set", "KEY=VALUE...", "Set any other config key in every run"},
       {"--json", "", "Print the results as JSON"}},
      run_bench};
  for (const Flag& flag : all_flags()) {
    if (std::ranges::count(kTrainFlags, std::string_view(flag.name)) > 0)
      command.options.push_back(option_for(flag));
  }
  return command;
}

}  // namespace zerotrain::cli
