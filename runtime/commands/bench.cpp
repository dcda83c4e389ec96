// Trains a model shape from random weights on each of several layouts, and measures it.
#include <c10/util/ScopeExit.h>

#include <array>
#include <cstdlib>
#include <sstream>

#include "checkpoint/pretrained/locate_model.h"
#include "core/random.h"
#include "models/spec/architecture.h"
#include "runtime/config/run_config.h"
#include "runtime/launch/launcher.h"
#include "zerotrain/commands.h"

namespace zerotrain {
namespace {

struct Preset {
  const char* name;
  const char* family;
  int64_t vocabulary, hidden_size, intermediate_size, layers, heads, kv_heads;
  bool tied;
};

// The shapes are SmolLM2's two smaller ones, then Qwen2.5's, then Llama 3's.
constexpr auto kPresets = std::to_array<Preset>({
    {"135m", "llama", 49152, 576, 1536, 30, 9, 3, true},
    {"360m", "llama", 49152, 960, 2560, 32, 15, 5, true},
    {"0.5b", "qwen2", 151936, 896, 4864, 24, 14, 2, true},
    {"1.5b", "qwen2", 151936, 1536, 8960, 28, 12, 2, true},
    {"3b", "qwen2", 151936, 2048, 11008, 36, 16, 2, true},
    {"7b", "qwen2", 152064, 3584, 18944, 28, 28, 4, false},
    {"14b", "qwen2", 152064, 5120, 13824, 48, 40, 8, false},
    {"32b", "qwen2", 152064, 5120, 27648, 64, 40, 8, false},
    {"8b", "llama", 128256, 4096, 14336, 32, 32, 8, false},
    {"70b", "llama", 128256, 8192, 28672, 80, 64, 8, false},
});

struct Offload {
  const char* name;
  Memory optimizer;
  Memory weights;
};

constexpr auto kOffloads = std::to_array<Offload>({{"none", Memory::kDevice, Memory::kDevice},
                                                   {"optimizer", Memory::kHost, Memory::kDevice},
                                                   {"all", Memory::kHost, Memory::kHost},
                                                   {"nvme", Memory::kDisk, Memory::kDisk}});

template <class Table>
std::vector<std::string> names_in(const Table& table) {
  std::vector<std::string> names;
  names.reserve(table.size());
  for (const auto& entry : table) names.emplace_back(entry.name);
  return names;
}

struct Case {
  int64_t stage;
  int64_t ranks;
  int64_t tensor_size;
  Offload offload;
};

std::vector<int64_t> rank_counts(const BenchRequest& request) {
  if (!request.ranks.empty()) return request.ranks;
  const auto device = request.settings.flags.find("device");
  const bool on_cpu = device != request.settings.flags.end() && join(device->second) == "cpu";
  return {on_cpu ? 1 : std::max(cuda_device_count(), 1)};
}

std::vector<Case> cases_of(const BenchRequest& request, Log& log) {
  std::vector<Case> cases;
  for (const std::string& name : request.offloads) {
    const auto* offload = std::ranges::find(kOffloads, name, &Offload::name);
    if (offload == kOffloads.end())
      throw InputError("--offload is {}; use {}", name, alternatives(names_in(kOffloads)));
    for (const int64_t stage : request.stages) {
      for (const int64_t tensor_size : request.tensor_sizes) {
        for (const int64_t ranks : rank_counts(request)) {
          if (ranks % tensor_size != 0) {
            log.note(formatted("left out: tensor-parallel {} does not divide {}", tensor_size,
                               counted(ranks, "rank")));
          } else if (offload->weights != Memory::kDevice && stage != 3) {
            log.note(formatted("left out: --offload {} needs stage 3, not {}", name, stage));
          } else {
            cases.push_back({stage, ranks, tensor_size, *offload});
          }
        }
      }
    }
  }
  if (cases.empty()) throw InputError("no combination of these settings can run");
  return cases;
}

Path model_folder(const std::string& shape, const Path& scratch, Log& log) {
  const auto* preset = std::ranges::find(kPresets, lowercase(shape), &Preset::name);
  if (preset == kPresets.end()) {
    if (shape.find('/') != std::string::npos || exists(Path(shape)))
      return locate_model(shape, {.weights = false}, log);
    throw InputError("--shape is {}; use {}, or a model's folder or hub name", shape,
                     join(names_in(kPresets)));
  }
  const Json config = {{"model_type", preset->family},
                       {"vocab_size", preset->vocabulary},
                       {"hidden_size", preset->hidden_size},
                       {"intermediate_size", preset->intermediate_size},
                       {"num_hidden_layers", preset->layers},
                       {"num_attention_heads", preset->heads},
                       {"num_key_value_heads", preset->kv_heads},
                       {"tie_word_embeddings", preset->tied}};
  write_file(scratch / "config.json", config.dump());
  return scratch;
}

// Writes one step's worth of random samples, which every step trains on again.
void write_samples(const Path& file, int64_t samples, int64_t length, int64_t vocabulary) {
  const KeyedRandom random(0);
  std::string lines;
  for (int64_t sample = 0; sample < samples; ++sample) {
    std::vector<uint64_t> ids(length);
    for (int64_t i = 0; i < length; ++i) ids[i] = random.bits(sample * length + i) % vocabulary;
    lines += Json{{"input_ids", ids}}.dump() + "\n";
  }
  write_file(file, lines);
}

Json summarize(const Path& metrics_file, int64_t warm_up_steps) {
  std::vector<Json> steps;
  std::istringstream lines(read_text_file(metrics_file));
  for (std::string line; std::getline(lines, line);) steps.push_back(Json::parse(line));
  const Json last = steps.back();
  steps.erase(steps.begin(), steps.begin() + warm_up_steps);
  std::ranges::sort(steps, {}, [](const Json& step) { return step["step_time_s"].get<double>(); });
  Json row = {{"fits", true}, {"peak_memory_bytes", last["peak_reserved_bytes"]}};
  for (const char* key : {"tokens_per_s", "step_time_s", "mfu", "compute_s",
                          "exposed_communication_s", "optimizer_s"})
    row[key] = steps[steps.size() / 2][key];
  return row;
}

Json run_case(const BenchRequest& request, const Case& layout, const Path& program,
              const Path& model, const Path& scratch, Observer& observer) {
  const Path output = scratch / "run";
  const Path data = scratch / "data.jsonl";
  const int64_t samples =
      request.micro_batch * request.accumulation * layout.ranks / layout.tensor_size;
  write_samples(data, samples, request.length, read_architecture(model / "config.json").vocabulary);
  Launch launch{.program = program, .ranks = static_cast<int>(layout.ranks)};
  const RunConfig& table = declared_settings();
  launch.arguments = {launch.program, "train", "--from-scratch", "--overwrite", "--no-export"};
  for (const AnySetting& setting : std::initializer_list<AnySetting>{
           table.model.with(model), table.data.with({data}), table.output.with(output),
           table.micro_batch.with(request.micro_batch), table.grad_accum.with(request.accumulation),
           table.global_batch.with(samples), table.seq_len.with(request.length),
           table.max_steps.with(request.warm_up_steps + request.steps),
           table.wall_clock_breakdown.with(true), table.stage.with(layout.stage),
           table.tensor_size.with(layout.tensor_size),
           table.optimizer_device.with(layout.offload.optimizer),
           table.weights_device.with(layout.offload.weights)})
    std::ranges::copy(setting.as_arguments(), std::back_inserter(launch.arguments));
  for (const std::string& assignment : request.settings.assignments)
    launch.arguments.insert(launch.arguments.end(), {"--set", assignment});
  for (const auto& [name, values] : request.settings.flags) {
    launch.arguments.push_back("--" + name);
    std::ranges::copy(values, std::back_inserter(launch.arguments));
  }

  const std::optional<Failure> failure = launch_ranks(launch, observer);
  if (failure && failure->exit_status == 2) throw InputError("{}", failure->message);
  if (failure && failure->exit_status != 3) throw Error("{}", failure->message);
  Json row = failure ? Json{{"fits", false}, {"reason", failure->message}}
                     : summarize(output / "metrics.jsonl", request.warm_up_steps);
  row.update({{"stage", layout.stage},
              {"ranks", layout.ranks},
              {"tensor_parallel", layout.tensor_size},
              {"offload", layout.offload.name}});
  return row;
}

// Scaling is the throughput per rank, relative to the same layout on the fewest ranks that it ran
// on.
void add_scaling(Json& rows) {
  const auto throughput_per_rank = [](const Json& row) {
    return row["tokens_per_s"].get<double>() / row["ranks"].get<double>();
  };
  for (Json& row : rows) {
    if (row["fits"] == false) continue;
    const Json* fewest = &row;
    for (const Json& other : rows) {
      const auto same = [&](const char* key) { return other[key] == row[key]; };
      if (same("fits") && same("stage") && same("tensor_parallel") && same("offload") &&
          other["ranks"] < (*fewest)["ranks"])
        fewest = &other;
    }
    row["scaling"] = throughput_per_rank(row) / throughput_per_rank(*fewest);
  }
}

}  // namespace

std::vector<std::string> bench_preset_names() { return names_in(kPresets); }

std::vector<std::string> bench_offload_names() { return names_in(kOffloads); }

std::string bench(const BenchRequest& request, const Path& program, Observer& observer) {
  const std::vector<Case> cases = cases_of(request, observer);
  std::string scratch = std::filesystem::temp_directory_path() / "zerotrain-bench-XXXXXX";
  if (::mkdtemp(scratch.data()) == nullptr)
    throw Error("cannot create {}: {}", scratch, system_error_text());
  const auto tidy = c10::make_scope_exit([&] {
    std::error_code ignored;
    std::filesystem::remove_all(scratch, ignored);
  });
  const Path model = model_folder(request.shape, scratch, observer);
  Json rows = Json::array();
  for (const Case& layout : cases)
    rows.push_back(run_case(request, layout, program, model, scratch, observer));
  add_scaling(rows);
  return indented(rows);
}

}  // namespace zerotrain
