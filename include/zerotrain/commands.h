// What each command of the `zerotrain` program does. Those that return a string give the JSON that
// its --json prints. All throw InputError for bad input and CapacityError for what will not fit,
// and keep nothing that they are given.
#pragma once

#include "zerotrain/world.h"

namespace zerotrain {

struct TrainingOutcome {
  bool finished = true;
  // The model or the adapter, if one was written; or else the checkpoint to go on from.
  std::filesystem::path result;
  std::filesystem::path output;  // the run's folder
};

// The other side of a chat. Only rank 0's is called.
struct Conversant {
  std::function<std::optional<std::string>()> next_message;  // nothing ends the chat
  // The observer has been told of it piece by piece.
  std::function<void(const std::string& answer)> answered;
};

// These four are collective. `train` also throws DivergenceError.
TrainingOutcome train(World& world, const Settings& settings, Observer& observer);
std::string evaluate(World& world, const Settings& settings, Observer& observer);
std::string generate(World& world, const Settings& settings, Observer& observer);
void chat(World& world, const Settings& settings, const Conversant& user, Observer& observer);

// The rest run in one process.

// What `train` would need, from the model's config.json alone.
std::string plan(const Settings& settings, Log& log);

// What `train` would see of its data, with the first `shown` records.
std::string preview_data(const Settings& settings, int64_t shown, Log& log);

struct Consolidation {
  std::filesystem::path checkpoint;  // ours or DeepSpeed's, or a PEFT adapter
  std::filesystem::path output;
  std::optional<std::string> model;  // for config.json and the tokenizer, or as the base
  std::optional<std::string> dtype;
  std::string max_shard_size = "5GB";
  bool overwrite = false;
  bool adapter_only = false;  // of a LoRA checkpoint; otherwise the adapter is merged
  std::string revision;       // of a base on the hub, in place of the one that is recorded
};

// Streams the weights into a Hugging Face folder. Never opens the optimizer's moments.
void consolidate(const Consolidation& request, Log& log);

std::string inspect(const std::filesystem::path& checkpoint, bool verify);

struct BenchRequest {
  std::string shape = "135m";  // a preset, or a model's folder or hub name
  // Every combination is run.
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

// Trains on random weights by running `program train`. Returns a row for each layout.
std::string bench(const BenchRequest& request, const std::filesystem::path& program,
                  Observer& observer);

// Checks this machine. Returns a row for each check, with its remedy if it needs one.
std::string doctor();

// A page of Markdown that lists every config key.
std::string key_reference();

}  // namespace zerotrain
