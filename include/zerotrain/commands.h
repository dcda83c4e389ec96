// The commands of the `zerotrain` program, as functions. A function that returns a string returns
// the JSON that its command prints with --json. All of them throw InputError for bad input and
// CapacityError for a run that will not fit, and keep no reference to their arguments.
#pragma once

#include "zerotrain/reward.h"
#include "zerotrain/world.h"

namespace zerotrain {

struct TrainingOutcome {
  bool finished = true;
  // The exported model or adapter, if one was written; otherwise the checkpoint to resume from.
  std::filesystem::path result;
  std::filesystem::path output;  // the run's folder
};

// The user's side of a chat. Its functions are called only on rank 0.
struct Conversant {
  std::function<std::optional<std::string>()> next_message;  // nullopt ends the chat
  // Gets each complete answer. The observer has already received the text as it was generated.
  std::function<void(const std::string& answer)> answered;
};

// `train`, `evaluate`, `generate` and `chat` are collective. `train` also throws DivergenceError.
// `rewards` follow those of the flag `reward`, unless that flag names them.
TrainingOutcome train(World& world, const Settings& settings, Observer& observer,
                      const Rewards& rewards = {});
std::string evaluate(World& world, const Settings& settings, Observer& observer);
std::string generate(World& world, const Settings& settings, Observer& observer);
void chat(World& world, const Settings& settings, const Conversant& user, Observer& observer);

// The functions below are not collective: each runs in one process.

// Estimates the memory that `train` would need, from the model's config.json alone.
std::string plan(const Settings& settings, Log& log);

// Describes the data as `train` would see it, and includes the first `shown` records.
std::string preview_data(const Settings& settings, int64_t shown, Log& log);

struct Consolidation {
  std::filesystem::path checkpoint;  // zerotrain's or DeepSpeed's, or a PEFT adapter
  std::filesystem::path output;
  std::optional<std::string> model;  // the base model, or the source of config and tokenizer
  std::optional<std::string> dtype;
  std::string max_shard_size = "5GB";
  bool overwrite = false;
  bool adapter_only = false;  // write a LoRA checkpoint's adapter instead of merging it
  std::string revision;       // the base model's hub revision, instead of the recorded one
};

// Streams the weights into a Hugging Face folder. Never opens the optimizer's moments.
void consolidate(const Consolidation& request, Log& log);

std::string inspect(const std::filesystem::path& checkpoint, bool verify);

struct BenchRequest {
  std::string shape = "135m";  // a preset, or a model's folder or hub name
  // Every combination of stage, rank count, tensor-parallel size and offload is run.
  std::vector<int64_t> stages = {3};
  std::vector<int64_t> ranks;  // by default one for each visible GPU, else 1
  std::vector<int64_t> tensor_sizes = {1};
  std::vector<std::string> offloads = {"none"};

  int64_t micro_batch = 1;
  int64_t accumulation = 1;
  int64_t length = 1024;
  int64_t steps = 5;
  int64_t warm_up_steps = 2;
  Settings settings;  // its flags and assignments go to every run
};

std::vector<std::string> bench_preset_names();
// "none", "optimizer", "all" and "nvme".
std::vector<std::string> bench_offload_names();

// Trains on random weights by running `program train`. Returns a row for each combination.
std::string bench(const BenchRequest& request, const std::filesystem::path& program,
                  Observer& observer);

// Checks this machine. Returns a row for each check, with its remedy if it needs one.
std::string doctor();

// A page of Markdown that lists every config key.
std::string key_reference();

}  // namespace zerotrain
