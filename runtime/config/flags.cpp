#include "runtime/config/flags.h"

#include <array>

namespace zerotrain {
namespace {

using command::kData;
using command::kEval;
using command::kGenerate;
using command::kLaunch;
using command::kTrain;
constexpr unsigned kAll = kTrain | kEval | kGenerate;

constexpr auto kFlags = std::to_array<Flag>({
    {"model", "DIR|org/name", kAll | kData,
     "A Hugging Face folder, a hub name, a PEFT adapter or a checkpoint"},
    {"revision", "NAME", kAll | kData,
     "Its branch, tag or commit on the hub (default: the one that is recorded, else main)"},
    {"adapter", "DIR", kAll | kData, "A PEFT adapter or a LoRA checkpoint, to put on --model"},
    {"data", "FILE...", kTrain | kEval,
     "JSON Lines, a JSON array, .txt, .bin or .npy; also globs, and gzip"},
    {"data-cache", "DIR", kTrain | kEval | kData,
     "Where tokenised data is kept (default ~/.cache/zerotrain/tokens)"},
    {"chat-template", "chatml|FILE", kTrain | kEval | kData,
     "A Jinja template for chats, in place of the model's own"},
    {"chat-template-kwargs", "JSON", kTrain | kEval | kData,
     "Variables for the template, as in '{\"enable_thinking\": false}'"},
    {"token-dtype", "uint16|uint32", kTrain | kEval | kData,
     "The ids of .bin files (default: as the header or the vocabulary says)"},
    {"output", "DIR", kTrain, "Where the model, checkpoints and metrics go"},
    {"overwrite", "", kTrain, "Replace an earlier run in the output folder"},
    {"from-scratch", "", kTrain, "Start from random weights; the model needs only config.json"},

    {"nproc", "N", kAll | kLaunch,
     "Ranks on this host (default: one for each visible GPU, else 1)"},
    {"device", "auto|cuda|cpu", kAll, "What the ranks compute on"},
    {"threads", "N", kAll, "CPU threads for each rank (default: its share of the cores)"},
    {"backend", "auto|nccl|gloo|shm", kAll, "How the ranks communicate"},
    {"share-gpus", "", kAll, "Allow more ranks than GPUs; slow, and meant for testing"},

    {"include", "N,N", kAll | kLaunch, "Use only these cards, numbered as nvidia-smi shows them"},
    {"auto-free-gpus", "", kAll | kLaunch,
     "Use only the cards that are free (or AUTO_FREE_GPUS=1)"},
    {"free-gpu-mem-mb", "MIB", kAll | kLaunch,
     "A card is free below this much use (or FREE_GPU_MEM_MB; default 500)"},
    {"wait-for-gpus", "TIME", kAll | kLaunch, "Wait this long for enough free cards, as in 2h"},
    {"dry-run", "", kAll | kLaunch, "Show the ranks and their cards, and start nothing"},

    {"nnodes", "N", kAll | kLaunch, "Hosts in the job; run the command on each"},
    {"node-rank", "N", kAll | kLaunch, "This host's number, from 0"},
    {"master-addr", "HOST", kAll | kLaunch, "The address of host 0"},
    {"master-port", "PORT", kAll | kLaunch,
     "Where the ranks meet (default: a free one, or 29500 for several hosts)"},
    {"join-timeout", "TIME", kAll | kLaunch, "For all ranks to arrive (default 10m)"},
    {"timeout", "TIME", kAll | kLaunch,
     "For ranks to wait while none gets any further (default 10m)"},
    {"heartbeat-timeout", "TIME", kAll | kLaunch, "For another host to be silent (default 6s)"},
    {"max-restarts", "N", kTrain | kLaunch,
     "After a rank fails, resume from the last checkpoint up to N times"},

    {"micro-batch", "N", kTrain | kEval, "Samples that a rank takes at once"},
    {"grad-accum", "N", kTrain, "Micro-batches in a step"},
    {"lr", "RATE", kTrain, "The peak learning rate (default 5e-5)"},
    {"no-dropout", "", kTrain, "Turn off the model's dropout, and an adapter's"},
    {"weight-decay", "RATE", kTrain, "The optimizer's weight decay"},
    {"spare-biases-and-norms", "", kTrain,
     "Do not decay them (the default with no optimizer section)"},
    {"warmup-steps", "N", kTrain, "Steps of learning-rate warm-up; below 1, a fraction of all"},
    {"dtype", "bf16|fp16|fp32", kAll, "The precision to compute in"},
    {"export-dtype", "bf16|fp16|fp32", kTrain,
     "The result's precision (default: the input's, or that of training if it is finer)"},

    {"max-steps", "N", kTrain, "Optimizer steps, over as many epochs as that takes"},
    {"epochs", "N", kTrain, "Passes over the data (default 1)"},
    {"packing", "", kTrain | kEval | kData,
     "Fill each sample with whole records, which do not see each other"},
    {"seq-len", "N", kTrain | kEval | kData,
     "The most tokens in a sample (default: 2048 for texts and packs; chats stay whole)"},
    {"too-long", "cut|drop", kTrain | kEval | kData,
     "For chats and completions that do not fit (default: cut to --seq-len, or refuse)"},
    {"seed", "N", kTrain | kGenerate,
     "For the data order, fresh weights and sampling (default 42)"},
    {"no-shuffle", "", kTrain, "Take the samples in the order of the files"},
    {"eval-data", "FILE...", kTrain, "Held-out data, scored before and after training"},
    {"eval-steps", "N", kTrain, "Also score it every N steps"},
    {"no-export", "", kTrain, "Do not write the model at the end"},

    {"lora-rank", "N", kTrain, "Train LoRA adapters of this rank, and freeze the rest"},
    {"lora-alpha", "ALPHA", kTrain, "They count alpha / rank times (default: twice the rank)"},
    {"lora-targets", "MODULE...", kTrain,
     "Such as q_proj,v_proj (default: all of the layers' linear modules)"},
    {"lora-dropout", "RATE", kTrain, "Of the adapters' inputs (default 0, or a given adapter's)"},
    {"modules-to-save", "MODULE...", kTrain,
     "Train these whole beside the adapters, as in lm_head"},
    {"trainable-tokens", "none|ID...", kTrain,
     "And these tokens' rows (default: those of a chat template that is new to the model)"},
    {"freeze", "REGEX...", kTrain, "Do not train the tensors whose names contain a match"},
    {"quantize-base", "nf4", kAll, "Keep the layers' frozen linear weights in 4 bits"},

    {"recompute", "", kTrain,
     "Recompute each block in backward instead of keeping its activations"},
    {"recompute-level", "none|elementwise|block", kTrain,
     "Or only the norms and activation functions"},
    {"auto-fit", "", kTrain, "If the run would not fit, take the fastest placement that does"},
    {"no-fit-check", "", kTrain, "Go on even if the run is not expected to fit"},
    {"gpu-memory", "SIZE", kTrain, "What each rank may use of its device (default: what is free)"},
    {"host-memory", "SIZE", kTrain,
     "What the ranks may use of the host's RAM (default: what is free)"},

    {"trace", "FILE", kTrain, "Write a timeline of all streams and ranks, for Perfetto"},
    {"peak-tflops", "RATE", kTrain,
     "A rank's peak, for MFU (default: the rate of a large matrix product)"},

    {"save-steps", "N", kTrain, "Save a checkpoint every N steps, and after the last"},
    {"keep-last", "N", kTrain, "Keep only the newest N checkpoints"},
    {"resume", "auto|PATH", kTrain,
     "Go on from a checkpoint; auto takes the newest whole one, if any"},
    {"restart-data", "", kTrain,
     "When resuming with other data or another seed, start at its beginning"},
    {"continue-data", "", kTrain, "Or go on at the same fraction of the epoch"},

    {"prompt", "TEXT", kGenerate, "The text to continue"},
    {"max-new-tokens", "N", kGenerate, "The most tokens to generate (default 128)"},
    {"temperature", "T", kGenerate, "Above 0, sample instead of taking the likeliest token"},
    {"top-k", "N", kGenerate, "Sample among the N likeliest tokens"},
    {"top-p", "P", kGenerate, "Sample among the likeliest tokens that add up to this probability"},

    {"no-fused-kernels", "", kAll, "Debugging: run the plain ATen twin of every fused kernel"},
    {"stress-streams", "SEED", kAll,
     "Debugging, on CPU: delay streams at random and poison freed slots"},
    {"throttle-copies", "SIZE", kTrain,
     "Benchmarking, on CPU: copy only this much a second to the host"},
    {"blocking-copies", "", kTrain, "Benchmarking: wait for each copy to the host"},
});

}  // namespace

std::span<const Flag> all_flags() { return kFlags; }

std::string flag_key(std::string_view name) {
  std::string key = formatted("zerotrain.{}", name);
  std::ranges::replace(key, '-', '_');
  return key;
}

Json flag_value(const std::string& name, const std::vector<std::string>& values) {
  const auto* flag = std::ranges::find(kFlags, name, &Flag::name);
  if (flag == kFlags.end()) {
    std::vector<std::string> names(kFlags.size());
    std::ranges::transform(kFlags, names.begin(), &Flag::name);
    const std::optional<std::string> nearest = nearest_word(name, names);
    throw InputError("there is no flag {}{}", name,
                     nearest ? formatted("; did you mean {}?", *nearest) : "");
  }
  if (std::string_view(flag->value).ends_with("...")) return values;
  if (values.size() == 1) return values[0];
  if (values.empty() && *flag->value == '\0') return true;
  throw InputError("--{} takes one value", name);
}

void erase_launch_flags(Config& config) {
  for (const Flag& flag : kFlags) {
    if ((flag.commands & kLaunch) != 0) config.erase(flag_key(flag.name));
  }
}

void require_flag(const Config& config, std::string_view name) {
  const Json& value = config.value(flag_key(name));
  if (value.empty() || value == Json("")) throw InputError("--{} is required", name);
}

std::optional<int64_t> read_size_flag(const Config& config, std::string_view name) {
  if (!config.is_decided(flag_key(name))) return std::nullopt;
  return parse_bytes(as_typed(config.value(flag_key(name))), formatted("--{}", name));
}

std::optional<double> read_time_flag(const Config& config, std::string_view name) {
  if (!config.is_decided(flag_key(name))) return std::nullopt;
  return parse_seconds(as_typed(config.value(flag_key(name))), formatted("--{}", name));
}

bool move_flag(Config& config, const std::string& name, const std::string& key, Log& log) {
  const std::string own_key = flag_key(name);
  const bool given = config.is_decided(own_key);
  if (given) config.impose(key, config.value(own_key), "--" + name, log);
  config.erase(own_key);
  return given;
}

}  // namespace zerotrain
