// The table of settings. The parser, --help, `zerotrain keys`, a run's record, the hosts' agreement
// and the check of a resume all come from it.
#pragma once

#include <set>

#include "comm/mesh.h"
#include "data/batching/batch_plan.h"
#include "data/readers/token_files.h"
#include "engine/block_walker.h"
#include "kernels/kinds.h"
#include "objectives/objective_options.h"
#include "runtime/config/setting.h"

namespace zerotrain {

enum class DeviceChoice : uint8_t { kAuto, kCuda, kCpu };

constexpr int kMostRanks = 4096;

class RunConfig : public SettingTable {
  static constexpr unsigned kTrain = command::kTrain;
  static constexpr unsigned kGenerate = command::kGenerate | command::kChat;
  static constexpr unsigned kBatched = kTrain | command::kEval;
  static constexpr unsigned kAll = kBatched | kGenerate;
  static constexpr unsigned kOfModel = kAll | command::kData;
  static constexpr unsigned kOfData = kBatched | command::kData;
  static constexpr unsigned kOfLaunch = kAll | command::kLaunch;

  static constexpr Bounds kRanks{.least = 1, .most = kMostRanks};
  static constexpr Bounds kBatchFactor{.least = 1, .most = 1 << 20};  // three still fit an integer

  static Name flag(const char* name, const char* value, unsigned commands, const char* help) {
    return {nullptr, {name, value, commands, help}};
  }
  static Name key(const char* path, const char* help) { return {path, {.help = help}}; }
  static Name key(const char* path, const Name& its_flag) { return {path, its_flag.flag}; }

  // For the parameters of some optimizers or schedulers.
  static Rules of(std::vector<std::string> types, Json fallback, Bounds bounds = {});
  static std::vector<std::string> adams() { return {"Adam", "AdamW"}; }
  static std::vector<std::string> warmups() {
    return {"WarmupLR", "WarmupDecayLR", "WarmupCosineLR"};
  }
  static std::vector<std::string> with_the_trainers(std::vector<std::string> schedulers) {
    schedulers.insert(schedulers.end(), {"cosine", "linear", "constant"});
    return schedulers;
  }

  using enum Resume;
  using enum Hosts;

  std::string parameter_error_;
  std::set<std::string> inherited_;

 public:
  // With no setting given.
  RunConfig();
  // Reads the file, applies the command line, and checks the keys.
  RunConfig(const Settings& settings, Log& log);

  // Throws InputError for a bad value of any of that command's flags.
  void check_flags(unsigned command) const;
  // Or for a parameter that the optimizer or the scheduler does not have.
  void check_parameter_names() const;
  // Those of a scheduler that --scheduler has replaced.
  void drop_other_schedulers_parameters();
  // Those that only `launch` reads differ from host to host, and are no part of the run.
  RunConfig without_launch_flags() const;
  // What OUT/config.json holds. An "auto" that is left has had no effect, and is left out.
  Json record() const;
  // By key, all but the paths and limits that may differ between hosts.
  Json facts_to_agree_on() const;
  // For a run with no step left. Throws InputError for a setting that differs from its record. A
  // checkpoint knows its model and its samples, however they are named.
  void check_nothing_changes(const Json& earlier_record, bool is_exported,
                             bool has_checkpoint) const;

  // Takes the value of another table's setting. Errors will name `origin`.
  void inherit(const AnySetting& recorded, const std::string& origin);
  bool is_inherited(const AnySetting& setting) const { return inherited_.contains(setting.key()); }

  std::optional<Path> file;
  Json in_file = Json::object();          // what that says, by the settings' keys
  std::set<std::string> on_command_line;  // the keys of settings, or of sections that were removed
  std::optional<Grouping> kept_batch;     // a resumed run's steps stay this large on any ranks

  // clang-format off

  Text model{this, flag("model", "DIR|org/name", kOfModel,
      "A Hugging Face folder, a hub name, a PEFT adapter or a checkpoint"),
      {.resume = kNever, .hosts = kOwnPath}};
  Text revision{this, flag("revision", "NAME", kOfModel,
      "Its branch, tag or commit on the hub (default: the one that is recorded, else main)"),
      {.resume = kNever}};
  Text adapter{this, flag("adapter", "DIR", kOfModel,
      "A PEFT adapter or a LoRA checkpoint, to put on --model"),
      {.resume = kNever, .hosts = kOwnPath}};
  Switch from_scratch{this, flag("from-scratch", "", kTrain,
      "Start from random weights; the model needs only config.json"),
      {.resume = kNever, .record = InRecord::kAlways}};
  Texts add_tokens{this, flag("add-tokens", "TOKEN...", kTrain | command::kData,
      "New special tokens, whose rows start at the mean of the others"),
      {.resume = kNever}};

  Texts data{this, flag("data", "FILE...", kBatched,
      "JSON, Parquet, Arrow, CSV, text or tokens: files, globs, folders, or org/name[:config][:split]"),
      {.resume = kChangesSamples, .hosts = kOwnPath}};
  Verbatims columns{this, flag("columns", "FIELD=COLUMN...", kOfData,
      "Your names for a record's fields, as in prompt=question,completion=answer"),
      {.resume = kChangesSamples}};
  Switch skip_bad_records{this, flag("skip-bad-records", "", kOfData,
      "Leave out and count the records that cannot be trained on, instead of refusing the data"),
      {.resume = kChangesSamples}};
  Verbatims data_weights{this, flag("data-weights", "WEIGHT...", kTrain,
      "Each name of --data gives this share of the samples"),
      {.resume = kChangesSamples}};
  Text data_cache{this, flag("data-cache", "DIR", kOfData,
      "Where tokenised data is kept (default ~/.cache/zerotrain/tokens)"),
      {.hosts = kOwn}};
  Text chat_template{this, flag("chat-template", "chatml|FILE", kOfData | kGenerate,
      "A Jinja template for chats, in place of the model's own"),
      {.resume = kChangesSamples, .hosts = kOwnPath}};
  Verbatim chat_template_kwargs{this, flag("chat-template-kwargs", "JSON", kOfData | kGenerate,
      "Variables for the template, as in '{\"enable_thinking\": false}'"),
      {.resume = kChangesSamples}};
  Choice<> token_dtype{this, flag("token-dtype", "uint16|uint32", kOfData,
      "The ids of .bin files (default: as the header or the vocabulary says)"),
      {.choices = token_dtype_names(), .resume = kChangesSamples}};
  Switch packing{this, flag("packing", "", kOfData,
      "Fill each sample with whole records, which do not see each other"),
      {.resume = kChangesSamples, .record = InRecord::kAlways}};
  Integer seq_len{this, flag("seq-len", "N", kOfData,
      "The most tokens in a sample (default: 2048 for texts and packs; chats stay whole)"),
      {.bounds = {.least = 2, .most = 1 << 24}, .resume = kChangesSamples}};
  Choice<> too_long{this, flag("too-long", "cut|drop", kOfData,
      "For chats and completions that do not fit (default: cut to --seq-len, or refuse)"),
      {.resume = kChangesSamples}};
  Switch no_shuffle{this, flag("no-shuffle", "", kTrain,
      "Take the samples in the order of the files"),
      {.resume = kChangesSamples, .record = InRecord::kAlways}};

  Choice<ObjectiveKind> objective{this, flag("objective", "sft|dpo|ipo|simpo", kOfData,
      "Imitate the answers, or prefer the chosen one of each pair"),
      {.fallback = "sft", .choices = {"sft", "dpo", "ipo", "simpo"}, .resume = kUntilFinished}};
  Number beta{this, flag("beta", "B", kBatched,
      "A reward is this multiple of a log-probability's gain (default 0.1, or 2 for simpo)"),
      {.bounds = kPositive, .resume = kUntilFinished}};
  Number simpo_gamma{this, flag("simpo-gamma", "MARGIN", kBatched,
      "The margin between the rewards that simpo aims for"),
      {.fallback = 0.5, .resume = kUntilFinished}};
  Text reference{this, flag("reference", "DIR|org/name", kBatched,
      "The model that dpo and ipo measure gains against (default: the starting one)"),
      {.resume = kUntilFinished, .hosts = kOwnPath}};

  Texts eval_data{this, flag("eval-data", "FILE...", kTrain,
      "Held-out data, scored before and after training"),
      {.hosts = kOwnPath}};
  Number eval_split{this, flag("eval-split", "FRACTION", kTrain,
      "Or hold out this much of --data, chosen by the records' content"),
      {.bounds = {.most = 1, .open_below = true, .open_above = true}, .resume = kChangesSamples}};
  Integer eval_steps{this, flag("eval-steps", "N", kTrain,
      "Also score it every N steps (default, for the next two: --save-steps, or a tenth of all)"),
      {.bounds = kFromOne}};
  Switch keep_best{this, flag("keep-best", "", kTrain,
      "Keep the checkpoint with the lowest held-out loss, and export that one"),
      {.resume = kUntilFinished, .record = InRecord::kAlways}};
  Integer patience{this, flag("patience", "N", kTrain,
      "Stop once N scorings in a row have not lowered that loss"),
      {.bounds = kFromOne}};

  Text output{this, flag("output", "DIR", kTrain, "Where the model, checkpoints and metrics go"),
      {.hosts = kOwnPath}};
  Switch overwrite{this, flag("overwrite", "", kTrain,
      "Replace an earlier run in the output folder"),
      {.record = InRecord::kNever}};
  Precision export_dtype{this, flag("export-dtype", "bf16|fp16|fp32", kTrain,
      "The result's precision (default: the input's, or that of training if it is finer)"),
      {.resume = kUntilExported}};
  Switch no_export{this, flag("no-export", "", kTrain, "Do not write the model at the end"),
      {.record = InRecord::kAlways}};
  Integer save_steps{this, flag("save-steps", "N", kTrain,
      "Save a checkpoint every N steps and after the last, in place of the automatic ones"),
      {.bounds = kFromOne}};
  Time save_interval{this, flag("save-interval", "TIME", kTrain,
      "Save an automatic checkpoint after this long, or after 500 steps if that is sooner"),
      {.fallback = "30m"}};
  Integer keep_last{this, flag("keep-last", "N", kTrain, "Keep only the newest N checkpoints"),
      {.bounds = kFromOne}};
  Text resume{this, flag("resume", "auto|PATH", kTrain,
      "Go on from a checkpoint, with its settings; auto takes the newest whole one, if any"),
      {.record = InRecord::kNever, .hosts = kOwnPath}};
  Switch restart_data{this, flag("restart-data", "", kTrain,
      "When resuming with other data or another seed, start at its beginning"),
      {.record = InRecord::kNever}};
  Switch continue_data{this, flag("continue-data", "", kTrain,
      "Or go on at the same fraction of the epoch"),
      {.record = InRecord::kNever}};

  Text prompt{this, flag("prompt", "TEXT", command::kGenerate, "The text to continue")};
  Switch chat{this, flag("chat", "", command::kGenerate,
      "Take it as a user's message, and answer through the chat template")};
  Text system{this, flag("system", "TEXT", kGenerate, "A system message to begin the chat with")};
  Integer max_new_tokens{this, flag("max-new-tokens", "N", kGenerate,
      "The most tokens to generate (default 128, or 2048 for an answer in a chat)"),
      {.bounds = kFromOne}};
  Number temperature{this, flag("temperature", "T", kGenerate,
      "Above 0, sample instead of taking the likeliest token")};
  Integer top_k{this, flag("top-k", "N", kGenerate, "Sample among the N likeliest tokens"),
      {.bounds = kFromOne}};
  Number top_p{this, flag("top-p", "P", kGenerate,
      "Sample among the likeliest tokens that add up to this probability"),
      {.fallback = 1, .bounds = {.most = 1, .open_below = true}}};

  Precision dtype{this, flag("dtype", "bf16|fp16|fp32", kAll, "The precision to compute in"),
      {.resume = kUntilFinishedHere, .record = InRecord::kNever}};
  Integer seed{this, flag("seed", "N", kTrain | kGenerate,
      "For the data order, fresh weights and sampling"),
      {.fallback = 42, .resume = kChangesSamples}};
  Integer micro_batch{this, key("train_micro_batch_size_per_gpu", flag("micro-batch", "N", kBatched,
      "Samples that a rank has the memory for at once")),
      {.bounds = kBatchFactor}};
  Integer grad_accum{this, key("gradient_accumulation_steps", flag("grad-accum", "N", kTrain,
      "Micro-batches in a step")),
      {.bounds = kBatchFactor}};
  Integer global_batch{this, key("train_batch_size",
      "Samples in a step. Whichever of the three sizes is missing follows from the others, or is 1"),
      {.bounds = {.least = 1, .most = 1 << 30}, .resume = kUntilFinishedHere}};
  Integer pass_tokens{this, flag("pass-tokens", "N", kBatched,
      "The most tokens in a pass over the blocks (default: by the memory); 0 keeps the micro-batches")};
  Integer tile_tokens{this, flag("tile-tokens", "N", kTrain,
      "Under --recompute, the most of those that a block works on at once (default: by the memory)"),
      {.bounds = kFromOne}};
  Integer head_rows{this, flag("head-rows", "N", kTrain,
      "The most tokens whose logits exist at once (default: 512 or more, and on a GPU by the memory)"),
      {.bounds = {.least = 1, .most = 1 << 20}}};
  Integer max_steps{this, flag("max-steps", "N", kTrain,
      "Optimizer steps, over as many epochs as that takes")};
  Number epochs{this, flag("epochs", "N", kTrain, "Passes over the data"),
      {.fallback = 1, .bounds = {.most = 1e9, .open_below = true}}};
  Number lr{this, key("optimizer.params.lr", flag("lr", "RATE", kTrain,
      "The peak learning rate; for pairs the default is 1e-6, or 1e-5 with LoRA")),
      of({}, 5e-5)};
  Choice<> scheduler_type{this, key("scheduler.type", flag("scheduler", "cosine|linear|constant", kTrain,
      "The Trainer's schedules, or one of DeepSpeed's (default: a constant rate)")),
      {.choices = with_the_trainers({"WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "LRRangeTest", "OneCycle"}),
       .resume = kUntilFinished}};
  Number warmup_steps{this, key("scheduler.params.warmup_num_steps", flag("warmup-steps", "N", kTrain,
      "Steps of learning-rate warm-up; below 1, a fraction of all")),
      of(with_the_trainers(warmups()), nullptr)};
  Number weight_decay{this, key("optimizer.params.weight_decay", flag("weight-decay", "RATE", kTrain,
      "The optimizer's weight decay (default 0, or 0.01 with torch_adam)")),
      of({}, nullptr)};
  Switch spare_biases_and_norms{this, flag("spare-biases-and-norms", "", kTrain,
      "Do not decay them (the default with no optimizer section)"),
      {.resume = kUntilFinished}};
  Switch no_dropout{this, flag("no-dropout", "", kTrain,
      "Turn off the model's dropout, and an adapter's"),
      {.resume = kUntilFinished, .record = InRecord::kAlways}};
  Number router_aux_loss{this, flag("router-aux-loss", "WEIGHT", kTrain,
      "Add this multiple of the loss that balances the experts (default: as the model's config)"),
      {.resume = kUntilFinished}};

  Integer lora_rank{this, flag("lora-rank", "N", kTrain,
      "Train LoRA adapters of this rank, and freeze the rest"),
      {.bounds = {.least = 1, .most = 1 << 16}, .resume = kNever}};
  Number lora_alpha{this, flag("lora-alpha", "ALPHA", kTrain,
      "They count alpha / rank times (default: twice the rank)"),
      {.bounds = kPositive, .resume = kNever}};
  Verbatims lora_targets{this, flag("lora-targets", "MODULE...", kTrain,
      "Such as q_proj,v_proj (default: all of the layers' linear modules)"),
      {.resume = kNever}};
  Number lora_dropout{this, flag("lora-dropout", "RATE", kTrain,
      "Of the adapters' inputs (default 0, or a given adapter's)"),
      {.bounds = kBelowOne, .resume = kUntilFinished}};
  Verbatims modules_to_save{this, flag("modules-to-save", "MODULE...", kTrain,
      "Train these whole beside the adapters, as in lm_head"),
      {.resume = kNever}};
  Verbatims trainable_tokens{this, flag("trainable-tokens", "none|ID...", kTrain,
      "And these tokens' rows (default: those of a chat template that is new to the model)"),
      {.resume = kNever}};
  Texts freeze{this, flag("freeze", "REGEX...", kTrain,
      "Do not train the tensors whose names contain a match"),
      {.resume = kNever}};

  Choice<> quantize_base{this, flag("quantize-base", "nf4", kAll,
      "Keep the layers' frozen linear weights in 4 bits"),
      {.choices = {"nf4", "none"}, .resume = kUntilFinished}};
  Switch recompute{this, flag("recompute", "", kTrain,
      "Recompute each block in backward instead of keeping its activations"),
      {.record = InRecord::kAlways}};
  Choice<Recompute> recompute_level{this, flag("recompute-level", "none|elementwise|block", kTrain,
      "Or only the norms and activation functions")};
  Switch auto_fit{this, flag("auto-fit", "", kTrain,
      "If the run would not fit, take the fastest placement that does"),
      {.record = InRecord::kAlways}};
  Switch no_fit_check{this, flag("no-fit-check", "", kAll,
      "Go on even if the run is not expected to fit"),
      {.record = InRecord::kAlways}};
  Size gpu_memory{this, flag("gpu-memory", "SIZE", kAll,
      "What each rank may use of its device (default: what is free)"),
      {.hosts = kOwn}};
  Size host_memory{this, flag("host-memory", "SIZE", kAll,
      "What the ranks may use of the host's RAM (default: what is free)"),
      {.hosts = kOwn}};

  Integer stage{this, key("zero_optimization.stage", flag("stage", "0|1|2|3", kAll,
      "The ZeRO stage, which says what is partitioned; 3 with no config at all")),
      {.fallback = 0, .bounds = {.most = 3}}};
  Integer shard_size{this, key("zero_optimization.mics_shard_size", flag("shard-size", "N", kAll,
      "Partition among each N data-parallel ranks, such as a host's (default: among all)")),
      {.bounds = {.least = -1, .most = kRanks.most}}};
  Integer nproc{this, flag("nproc", "N", kOfLaunch,
      "Ranks on this host (default: one for each visible GPU, else 1)"),
      {.bounds = kRanks}};
  Choice<DeviceChoice> device{this, flag("device", "auto|cuda|cpu", kAll,
      "What the ranks compute on"),
      {.fallback = "auto"}};
  Integer threads{this, flag("threads", "N", kAll,
      "CPU threads for each rank (default: its share of the cores)"),
      {.bounds = kRanks, .hosts = kOwn}};
  Choice<Backend> backend{this, flag("backend", "auto|nccl|gloo|shm", kAll,
      "How the ranks communicate"),
      {.fallback = "auto", .choices = {"auto", "shm", "gloo", "nccl"}}};
  Verbatims include{this, flag("include", "N,N", kOfLaunch,
      "Use only these cards, numbered as nvidia-smi shows them")};
  Switch auto_free_gpus{this, flag("auto-free-gpus", "", kOfLaunch,
      "Use only the cards that are free (or AUTO_FREE_GPUS=1)")};
  Integer free_gpu_mem_mb{this, flag("free-gpu-mem-mb", "MIB", kOfLaunch,
      "A card is free below this much use, or FREE_GPU_MEM_MB"),
      {.fallback = 500, .bounds = {.least = 1, .most = 1 << 30}}};
  Time wait_for_gpus{this, flag("wait-for-gpus", "TIME", kOfLaunch,
      "Wait this long for enough free cards, as in 2h")};
  Switch dry_run{this, flag("dry-run", "", kOfLaunch,
      "Show the ranks and their cards, and start nothing")};

  Integer nnodes{this, flag("nnodes", "N", kOfLaunch, "Hosts in the job; run the command on each"),
      {.fallback = 1, .bounds = kRanks}};
  Integer node_rank{this, flag("node-rank", "N", kOfLaunch, "This host's number, from 0")};
  Text master_addr{this, flag("master-addr", "HOST", kOfLaunch, "The address of host 0")};
  Integer master_port{this, flag("master-port", "PORT", kOfLaunch,
      "Where the ranks meet (default: a free one, or 29500 for several hosts)"),
      {.bounds = {.most = 65535}}};
  Time join_timeout{this, flag("join-timeout", "TIME", kOfLaunch, "For all ranks to arrive"),
      {.fallback = "10m"}};
  Time timeout{this, flag("timeout", "TIME", kOfLaunch,
      "For ranks to wait while none gets any further"),
      {.fallback = "10m"}};
  Time heartbeat_timeout{this, flag("heartbeat-timeout", "TIME", kOfLaunch,
      "For another host to be silent"),
      {.fallback = "6s"}};
  Integer max_restarts{this, flag("max-restarts", "N", kTrain | command::kLaunch,
      "After a rank fails, resume from the last checkpoint up to N times"),
      {.fallback = 0, .bounds = {.most = 1e6}}};

  Verbatims report_to{this, flag("report-to", "wandb|mlflow...", kTrain,
      "Also log the metrics there, through that tracker's own Python client")};
  Text trace{this, flag("trace", "FILE", kTrain,
      "Write a timeline of all streams and ranks, for Perfetto"),
      {.record = InRecord::kNever}};
  Number peak_tflops{this, flag("peak-tflops", "RATE", kTrain,
      "A rank's peak, for MFU (default: the card's published one, else a large product's rate)"),
      {.bounds = kPositive, .hosts = kOwn}};

  Switch share_gpus{this, flag("share-gpus", "", kAll, "Allow more ranks than GPUs, which is slow")};
  Choice<AttentionChoice> attention{this, flag("attention", "auto|flash|cudnn", kTrain,
      "A GPU's kernel for samples of one length (default: the faster in a trial at start-up)"),
      {.fallback = "auto", .choices = {"auto", "flash", "cudnn"}}};
  Switch no_fused_kernels{this, flag("no-fused-kernels", "", kAll,
      "Run the plain ATen twin of every fused kernel"),
      {.record = InRecord::kAlways}};
  Integer stress_streams{this, flag("stress-streams", "SEED", kAll,
      "On CPU: delay streams at random and poison freed slots")};
  Size throttle_copies{this, flag("throttle-copies", "SIZE", kTrain,
      "On CPU: copy only this much a second to the host")};
  Switch blocking_copies{this, flag("blocking-copies", "", kTrain,
      "Wait for each copy to the host")};

  // DeepSpeed's keys that have no flag.

  Switch bf16{this, key("bf16.enabled", "Compute in bf16; \"auto\" does if the device has it"),
      {.resume = kUntilFinishedHere}};
  Switch bf16_masters{this, key("bf16.bf16_master_weights_and_grads",
      "Keep the master weights and the gradients' sums in bf16"),
      {.resume = kUntilFinishedHere}};
  Switch bf16_moments{this, key("bf16.bf16_optimizer_states", "Keep the moments in bf16"),
      {.resume = kUntilFinishedHere}};
  Switch fp16{this, key("fp16.enabled", "Compute in fp16; \"auto\" does on a GPU without bf16"),
      {.resume = kUntilFinishedHere}};
  Switch autocast{this, key("torch_autocast.enabled",
      "Compute in the next key's precision, with fp32 master weights"),
      {.resume = kUntilFinishedHere, .record = InRecord::kNever}};
  Precision autocast_dtype{this, key("torch_autocast.dtype",
      "As in PyTorch, the default is fp16 on a GPU and bf16 on a CPU"),
      {.resume = kUntilFinishedHere, .record = InRecord::kNever}};
  Number loss_scale{this, key("fp16.loss_scale", "A fixed scale; 0 is dynamic"),
      {.fallback = 0, .resume = kUntilFinishedHere}};
  Integer initial_scale_power{this, key("fp16.initial_scale_power", "The first scale is 2 to this"),
      {.fallback = 16, .bounds = {.most = 64}, .resume = kUntilFinishedHere}};
  Number min_loss_scale{this, key("fp16.min_loss_scale", "The least scale"),
      {.fallback = 1, .resume = kUntilFinishedHere}};
  Integer loss_scale_window{this, key("fp16.loss_scale_window", "Clean steps between doublings"),
      {.fallback = 1000, .bounds = kFromOne, .resume = kUntilFinishedHere}};
  Integer hysteresis{this, key("fp16.hysteresis", "Overflows before the first halving"),
      {.fallback = 2, .resume = kUntilFinishedHere}};
  Switch consecutive_hysteresis{this, key("fp16.consecutive_hysteresis",
      "A clean step starts that count again"),
      {.resume = kUntilFinishedHere}};
  Precision communication_dtype{this, key("communication_data_type",
      "Of the gradients between ranks (default: that of training; in bf16, fp32 above 32 ranks)")};
  Precision sum_dtype{this, key("data_types.grad_accum_dtype",
      "Of the gradients' sum over micro-batches (default: fp32 if there is room)")};
  Number gradient_clipping{this, key("gradient_clipping", "The greatest norm; 0 turns it off"),
      {.fallback = 1, .resume = kUntilFinished, .record = InRecord::kAlways}};

  Section optimizer{this, key("optimizer", "")};
  Choice<> optimizer_type{this, key("optimizer.type",
      "Only Adam and AdamW can go on from each other's checkpoints"),
      {.fallback = "AdamW", .choices = {"Adam", "AdamW", "Lion", "SGD"}, .resume = kUntilFinished}};
  Structure betas{this, key("optimizer.params.betas", "The moments' decay"),
      of({"Adam", "AdamW", "Lion"}, {0.9, 0.999})};
  Number epsilon{this, key("optimizer.params.eps", "Added to the denominator"),
      of(adams(), 1e-8, kPositive)};
  Switch bias_correction{this, key("optimizer.params.bias_correction", "Of the moments"),
      of(adams(), true)};
  Switch adam_w_mode{this, key("optimizer.params.adam_w_mode", "Adam's decay is decoupled too"),
      of(adams(), true)};
  Switch torch_adam{this, key("optimizer.params.torch_adam", "Take PyTorch's default decay"),
      of(adams(), false)};
  Number momentum{this, key("optimizer.params.momentum", "As in PyTorch"),
      of({"SGD"}, 0, kBelowOne)};
  Number dampening{this, key("optimizer.params.dampening", "As in PyTorch"),
      of({"SGD"}, 0, kBelowOne)};
  Switch nesterov{this, key("optimizer.params.nesterov", "As in PyTorch"), of({"SGD"}, false)};

  Section scheduler{this, key("scheduler", "")};
  Integer last_batch_iteration{this, key("scheduler.params.last_batch_iteration",
      "The schedule starts after this step"),
      of({}, -1, {.least = -1})};
  Choice<> warmup_type{this, key("scheduler.params.warmup_type", "The warm-up's curve"),
      {.fallback = "log", .choices = {"log", "linear"}, .types = warmups(), .resume = kUntilFinished}};
  Number warmup_min_lr{this, key("scheduler.params.warmup_min_lr", "The first rate"),
      of({"WarmupLR", "WarmupDecayLR"}, 0)};
  Number warmup_max_lr{this, key("scheduler.params.warmup_max_lr",
      "The peak (default: the optimizer's rate)"),
      of({"WarmupLR", "WarmupDecayLR"}, nullptr)};
  Integer total_num_steps{this, key("scheduler.params.total_num_steps",
      "Where the decay ends (default: the run's length)"),
      of({"WarmupDecayLR", "WarmupCosineLR", "cosine", "linear"}, nullptr)};
  Number warmup_min_ratio{this, key("scheduler.params.warmup_min_ratio",
      "The first rate, over the peak"),
      of({"WarmupCosineLR"}, 0)};
  Number cos_min_ratio{this, key("scheduler.params.cos_min_ratio", "The last rate, over the peak"),
      of({"WarmupCosineLR"}, 1e-4)};
  Number range_min_lr{this, key("scheduler.params.lr_range_test_min_lr",
      "The first rate (default: the optimizer's)"),
      of({"LRRangeTest"}, nullptr)};
  Number range_step_size{this, key("scheduler.params.lr_range_test_step_size",
      "Steps in an interval"),
      of({"LRRangeTest"}, 2000, kPositive)};
  Number range_step_rate{this, key("scheduler.params.lr_range_test_step_rate",
      "The growth in an interval, over the first rate"),
      of({"LRRangeTest"}, 1)};
  Switch range_staircase{this, key("scheduler.params.lr_range_test_staircase",
      "Grow only as an interval ends"),
      of({"LRRangeTest"}, false)};
  Number cycle_min_lr{this, key("scheduler.params.cycle_min_lr", "The first rate; required"),
      of({"OneCycle"}, nullptr)};
  Number cycle_max_lr{this, key("scheduler.params.cycle_max_lr",
      "The peak (default: the optimizer's rate)"),
      of({"OneCycle"}, nullptr)};
  Number cycle_rise{this, key("scheduler.params.cycle_first_step_size", "Steps up"),
      of({"OneCycle"}, 2000, kPositive)};
  Number cycle_fall{this, key("scheduler.params.cycle_second_step_size",
      "Steps down (default: as many)"),
      of({"OneCycle"}, nullptr)};
  Number cycle_rise_stairs{this, key("scheduler.params.cycle_first_stair_count",
      "Stairs up; 0 is a slope"),
      of({"OneCycle"}, 0)};
  Number cycle_fall_stairs{this, key("scheduler.params.cycle_second_stair_count",
      "Stairs down (default: as many)"),
      of({"OneCycle"}, nullptr)};
  Number decay_step_size{this, key("scheduler.params.decay_step_size",
      "Steps in an interval of decay, after the cycle"),
      of({"OneCycle"}, 0)};
  Number decay_lr_rate{this, key("scheduler.params.decay_lr_rate", "The rate's decay in one"),
      of({"OneCycle"}, 0)};
  Switch cycle_momentum{this, key("scheduler.params.cycle_momentum",
      "Cycle the first beta against the rate"),
      of({"OneCycle"}, true)};
  Number cycle_min_mom{this, key("scheduler.params.cycle_min_mom", "Its least"),
      of({"OneCycle"}, 0.8, kBelowOne)};
  Number cycle_max_mom{this, key("scheduler.params.cycle_max_mom", "Its greatest"),
      of({"OneCycle"}, 0.9, kBelowOne)};
  Number decay_mom_rate{this, key("scheduler.params.decay_mom_rate",
      "Its growth in an interval of decay"),
      of({"OneCycle"}, 0)};

  Integer reduce_bucket{this, key("zero_optimization.reduce_bucket_size",
      "The most elements in a collective; \"auto\" is the hidden size squared"),
      {.fallback = 500'000'000, .bounds = kFromOne}};
  Integer gather_bucket{this, key("zero_optimization.allgather_bucket_size",
      "The same; the smaller of the two counts"),
      {.fallback = 500'000'000, .bounds = kFromOne}};
  Integer live_parameters{this, key("zero_optimization.stage3_max_live_parameters",
      "Elements that stay gathered, as far as there is room (default 0; \"auto\" is 1e9)")};
  Choice<Memory> optimizer_device{this, key("zero_optimization.offload_optimizer.device",
      "Where the optimizer's state lies"),
      {.fallback = "none", .choices = {"none", "cpu", "nvme"}}};
  Text optimizer_folder{this, key("zero_optimization.offload_optimizer.nvme_path",
      "Its folder (default: the output folder)"),
      {.hosts = kOwn}};
  Switch optimizer_pinned{this, key("zero_optimization.offload_optimizer.pin_memory",
      "Pin what is copied"),
      {.fallback = true}};
  Choice<Memory> weights_device{this, key("zero_optimization.offload_param.device",
      "Where the weights lie, at stage 3"),
      {.fallback = "none", .choices = {"none", "cpu", "nvme"}}};
  Text weights_folder{this, key("zero_optimization.offload_param.nvme_path",
      "Their folder (default: the output folder)"),
      {.hosts = kOwn}};
  Switch weights_pinned{this, key("zero_optimization.offload_param.pin_memory",
      "Pin what is copied"),
      {.fallback = true}};
  Switch cpu_checkpointing{this, key("activation_checkpointing.cpu_checkpointing",
      "Recompute, and keep the blocks' inputs in RAM")};

  Section tensor_parallel{this, key("tensor_parallel", "")};
  Integer tensor_size{this, key("tensor_parallel.autotp_size", "Ranks that split each layer"),
      {.fallback = 1, .bounds = {.most = kRanks.most}}};
  Integer grain{this, key("tensor_parallel.tp_grain_size",
      "A split falls on a multiple of this (default: the next key)"),
      {.bounds = kFromOne}};
  Integer inner_grain{this, key("tensor_parallel.tp.tp_grain_size", "The same"),
      {.fallback = 64, .bounds = kFromOne}};
  Structure layer_specs{this, key("tensor_parallel.partition_config.layer_specs",
      "Patterns of weights, and how they are split")};
  Switch use_default_specs{this, key("tensor_parallel.partition_config.use_default_specs",
      "Split the weights that match none too"),
      {.fallback = true}};

  Switch wall_clock_breakdown{this, key("wall_clock_breakdown",
      "Put each step's times and MFU in the metrics")};
  Interval steps_per_print{this, key("steps_per_print",
      "Print a line this often, or never with \"inf\"")};
  Switch tensorboard{this, key("tensorboard.enabled", "Write TensorBoard's events")};
  Text tensorboard_folder{this, key("tensorboard.output_path", "Where (default: OUT/tensorboard)")};
  Text tensorboard_job{this, key("tensorboard.job_name", "The folder in that"),
      {.fallback = "DeepSpeedJobName"}};
  Switch csv_monitor{this, key("csv_monitor.enabled", "Write a CSV file for each metric")};
  Text csv_folder{this, key("csv_monitor.output_path", "Where (default: OUT/csv_monitor)")};
  Text csv_job{this, key("csv_monitor.job_name", "The folder in that"),
      {.fallback = "DeepSpeedJobName"}};
  Switch wandb{this, key("wandb.enabled", "Log to Weights & Biases, unless --report-to is none")};
  Text wandb_project{this, key("wandb.project", "Its project (default: WANDB_PROJECT, or zerotrain)")};
  Text wandb_group{this, key("wandb.group", "Its group of runs")};
  Text wandb_team{this, key("wandb.team", "Its entity")};

  // clang-format on
};

// The table alone, with no setting given.
const RunConfig& declared_settings();

}  // namespace zerotrain
