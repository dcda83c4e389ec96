#include "runtime/bench.h"

#include <charconv>
#include <sstream>

#include "cli/command.h"
#include "cli/console.h"
#include "cli/table.h"
#include "runtime/flags.h"
#include "runtime/placement.h"

namespace zerotrain::cli {
namespace {

// These go to `train` as they are.
constexpr std::array kTrainFlags = {"device", "threads",   "backend",         "share-gpus",
                                    "dtype",  "recompute", "recompute-level", "peak-tflops"};

// A list may be given with spaces or with commas.
std::vector<std::string> words_of(const Invocation& invocation, const std::string& name) {
  std::vector<std::string> words;
  for (const Json& list : invocation.options.at(name)) {
    std::istringstream items(list.get<std::string>());
    for (std::string word; std::getline(items, word, ',');) words.push_back(word);
  }
  return words;
}

std::vector<int64_t> numbers_of(const Invocation& invocation, const std::string& name,
                                Range allowed, std::vector<int64_t> fallback) {
  if (!invocation.has(name)) return fallback;
  std::vector<int64_t> numbers;
  for (const std::string& word : words_of(invocation, name)) {
    int64_t& number = numbers.emplace_back(-1);
    if (*std::from_chars(word.data(), word.data() + word.size(), number).ptr != '\0' ||
        number < allowed.begin || number >= allowed.end)
      throw InputError("--{} is {}; it must be a whole number from {} to {}", name, word,
                       allowed.begin, allowed.end - 1);
  }
  if (numbers.empty()) throw InputError("--{} needs a number", name);
  return numbers;
}

BenchRequest request_of(const Invocation& invocation) {
  constexpr Range kCount{1, (1 << 20) + 1};
  BenchRequest request;
  if (invocation.has("shape")) request.shape = invocation.text("shape");
  if (invocation.has("offload")) request.offloads = words_of(invocation, "offload");
  Config device(
      {{"zerotrain", {{"device", invocation.has("device") ? invocation.text("device") : "auto"}}}},
      "the command line");
  request.ranks = numbers_of(invocation, "nproc", {1, 4097}, {local_rank_count(device)});
  request.stages = numbers_of(invocation, "stages", {0, 4}, request.stages);
  request.tensor_sizes = numbers_of(invocation, "tp", kCount, request.tensor_sizes);
  for (const auto& [name, value] : {std::pair("micro-batch", &request.micro_batch),
                                    {"grad-accum", &request.accumulation},
                                    {"seq-len", &request.length},
                                    {"steps", &request.steps}}) {
    const std::vector<int64_t> given = numbers_of(invocation, name, kCount, {*value});
    if (given.size() > 1) throw InputError("--{} takes one number", name);
    *value = given[0];
  }
  for (const char* name : kTrainFlags) {
    if (!invocation.has(name)) continue;
    request.train_flags.push_back(formatted("--{}", name));
    if (invocation.options.at(name).is_string())
      request.train_flags.push_back(invocation.text(name));
  }
  if (invocation.has("set")) {
    for (const Json& assignment : invocation.options.at("set"))
      request.train_flags.push_back("--set=" + assignment.get<std::string>());
  }
  return request;
}

std::string table_of(const Json& results) {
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

int run(const Invocation& invocation) {
  Console console;
  const BenchRequest request = request_of(invocation);
  count_stop_signals();
  const Json results =
      bench(request, {.program = own_program(), .stop_requests = stop_signal_count}, console);
  if (invocation.has("json")) {
    console.result_json({{"shape", request.shape},
                         {"micro_batch", request.micro_batch},
                         {"grad_accum", request.accumulation},
                         {"seq_len", request.length},
                         {"results", results}});
  } else {
    console.result(table_of(results));
  }
  return 0;
}

}  // namespace

Command bench_command() {
  Command command{
      "bench",
      "Measure speed and memory on random weights, over several layouts",
      {{"--shape", "NAME|MODEL",
        formatted("{} (default 135m), or a model's folder or hub name",
                  join(bench_preset_names()))},
       {"--stages", "N...", "ZeRO stages (default 3)"},
       {"--nproc", "N...", "Rank counts (default: one for each visible GPU, else 1)"},
       {"--tp", "N...", "Tensor-parallel sizes (default 1)"},
       {"--offload", join(bench_offload_names(), "|") + "...",
        "To RAM the optimizer or the weights too, or both to disk"},
       {"--micro-batch", "N", "Samples that a rank takes at once (default 1)"},
       {"--grad-accum", "N", "Micro-batches in a step (default 1)"},
       {"--seq-len", "N", "Tokens in a sample (default 1024)"},
       {"--steps", "N", "Steps to take the median of, after two to warm up (default 5)"},
       {"--set", "KEY=VALUE...", "Any other config key"},
       {"--json", "", "Print the results as JSON"}},
      run};
  for (const Flag& flag : all_flags()) {
    if (std::ranges::count(kTrainFlags, std::string_view(flag.name)) > 0)
      command.options.push_back(option_for(flag));
  }
  return command;
}

}  // namespace zerotrain::cli
