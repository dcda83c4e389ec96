// The table of settings. The parser, --help, `zerotrain keys`, the config that a run records, the
// check that hosts agree, and the check of a resume all come from this table.
#pragma once

#include <set>

#include "comm/mesh.h"
#include "data/batching/batch_plan.h"
#include "data/data_options.h"
#include "data/readers/token_files.h"
#include "engine/block_walker.h"
#include "generation/scorers.h"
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
  static constexpr unsigned kOfSampling = kGenerate | kBatched;
  static constexpr unsigned kOfPrompts = command::kGenerate | kBatched;
  static constexpr unsigned kOfModel = kAll | command::kData;
  static constexpr unsigned kOfData = kBatched | command::kData;
  static constexpr unsigned kOfLaunch = kAll | command::kLaunch;

  static constexpr Bounds kRanks{.least = 1, .most = kMostRanks};
  // The product of three such factors still fits in an int64_t.
  static constexpr Bounds kBatchFactor{.least = 1, .most = 1 << 20};

  static Name flag(const char* name, const char* value, unsigned commands, const char* help) {
    return {nullptr, {name, value, commands, help}};
  }
  static Name key(const char* path, const char* help) { return {path, {.help = help}}; }
  static Name key(const char* path, const Name& its_flag) { return {path, its_flag.flag}; }

  // The rules for a parameter that only the optimizers or schedulers in `types` have.
  static Rules of(std::vector<std::string> types, Json fallback, Bounds bounds = {});
  // The lower-case names are the Trainer's, for AdamW with 8-bit moments.
  static std::vector<std::string> adams(std::initializer_list<const char*> others = {}) {
    std::vector<std::string> names = {"Adam", "AdamW", "adamw_8bit", "adamw_bnb_8bit",
                                      "paged_adamw_8bit"};
    names.insert(names.end(), others.begin(), others.end());
    return names;
  }
  static std::vector<std::string> gpu_names();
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
  // Makes a config in which no setting is given.
  RunConfig();
  // Reads the file, applies the command line, and checks the keys.
  RunConfig(const Settings& given, Log& log);

  // Whether the objective trains on the model's own answers to the data's prompts.
  bool trains_on_own_answers() const { return traits_of(*objective).takes_rewards || *on_policy; }
  // The parallel sizes that the config asks for.
  Grid grid() const;
  // Throws InputError for a bad value of any of that command's flags.
  void check_flags(unsigned command) const;
  // Throws InputError for a parameter that the optimizer or the scheduler does not have.
  void check_parameter_names() const;
  // Clears the parameters of the config's scheduler once --scheduler has replaced it.
  void drop_other_schedulers_parameters();
  // A copy without the flags that only `launch` reads. They differ from host to host, and are not
  // part of the run.
  RunConfig without_launch_flags() const;
  // The contents of OUT/config.json. An "auto" that is still undecided had no effect, and is left
  // out.
  Json record() const;
  // The values that all hosts must agree on, by key. Paths and limits may differ between hosts.
  Json facts_to_agree_on() const;
  // For a run with no step left: throws InputError if a setting differs from `earlier_record`. With
  // a checkpoint, the model and the data are checked against that checkpoint instead, so their
  // names may differ.
  void check_nothing_changes(const Json& earlier_record, bool is_exported,
                             bool has_checkpoint) const;

  // Copies the value of `recorded`, a setting of another RunConfig. Errors will name `origin`.
  void inherit(const AnySetting& recorded, const std::string& origin);
  bool is_inherited(const AnySetting& setting) const { return inherited_.contains(setting.key()); }

  std::optional<Path> file;
  Json in_file = Json::object();  // the config file's values, by key
  // The keys of the settings that the command line gives, and of the sections that it removes.
  std::set<std::string> on_command_line;
  // The checkpoint's batch sizes. A resumed run keeps the global batch on any number of ranks.
  std::optional<Grouping> kept_batch;
  // These are set for a run that is given in the Trainer's arguments.
  std::optional<Path> arguments_file;
  std::set<std::string> by_default;          // the keys that have the Trainer's default
  std::optional<int64_t> answers_on_a_rank;  // TRL's batch size, where the model writes the answers

  // clang-format off

  Text model{this, flag("model", "DIR|org/name", kOfModel,
      "The model to load: a Hugging Face folder, a hub name, a PEFT adapter or a checkpoint"),
      {.resume = kNever, .hosts = kOwnPath}};
  Text revision{this, flag("revision", "NAME", kOfModel,
      "The model's branch, tag or commit on the hub (default: the one that an adapter or a "
      "checkpoint records, else main)"),
      {.resume = kNever}};
  Text adapter{this, flag("adapter", "DIR", kOfModel,
      "A PEFT adapter or a LoRA checkpoint to load on top of --model"),
      {.resume = kNever, .hosts = kOwnPath}};
  Switch from_scratch{this, flag("from-scratch", "", kTrain,
      "Start from random weights; --model then needs only a config.json"),
      {.resume = kNever, .record = InRecord::kAlways}};
  Texts add_tokens{this, flag("add-tokens", "TOKEN...", kTrain | command::kData,
      "Special tokens to add to the tokenizer. Their embeddings start at the mean of the existing "
      "ones"),
      {.resume = kNever}};
  Text eos_token{this, flag("eos-token", "TOKEN", kTrain | command::kData,
      "Another end-of-text token for the tokenizer, such as the one that ends a new template's turns"),
      {.resume = kChangesSamples}};

  Texts data{this, flag("data", "FILE...", kBatched | command::kGenerate,
      "The dataset: files, globs, folders, or a hub dataset as org/name[:config][:split]. Files "
      "may be JSON, Parquet, Arrow, CSV, text or token ids"),
      {.resume = kChangesSamples, .hosts = kOwnPath}};
  Verbatims columns{this, flag("columns", "FIELD=COLUMN...", kOfData | command::kGenerate,
      "Map the fields that zerotrain reads to your dataset's columns, as in "
      "prompt=question,completion=answer"),
      {.resume = kChangesSamples}};
  Switch skip_bad_records{this, flag("skip-bad-records", "", kOfData | command::kGenerate,
      "Skip and count the records that cannot be used, instead of stopping with an error"),
      {.resume = kChangesSamples}};
  Verbatims data_weights{this, flag("data-weights", "WEIGHT...", kTrain,
      "Mixing weights, one for each entry of --data: 3 1 draws three quarters of the samples from "
      "the first entry"),
      {.resume = kChangesSamples}};
  Text data_cache{this, flag("data-cache", "DIR", kOfData,
      "The folder that caches tokenised data (default ~/.cache/zerotrain/tokens)"),
      {.hosts = kOwn}};
  Text chat_template{this, flag("chat-template", "chatml|FILE", kOfData | kGenerate,
      "The chat template to use in place of the model's own: chatml, or a Jinja file"),
      {.resume = kChangesSamples, .hosts = kOwnPath}};
  Text chat_template_text{this, flag("chat-template-text", "JINJA", kOfData,
      "The same, given as the template's text"),
      {.resume = kChangesSamples}};
  Verbatim chat_template_kwargs{this, flag("chat-template-kwargs", "JSON", kOfData | kGenerate,
      "Variables to pass to the chat template, as in '{\"enable_thinking\": false}'"),
      {.resume = kChangesSamples}};
  Choice<> token_dtype{this, flag("token-dtype", "TYPE", kOfData,
      "NumPy's name for the integer type of the token ids in .bin files, such as uint16 (default: "
      "from the file's header, else from the vocabulary size)"),
      {.choices = token_dtype_names(), .resume = kChangesSamples}};
  Switch packing{this, flag("packing", "", kOfData,
      "Pack several whole records into each sample of up to --seq-len tokens. Attention does not "
      "cross between records"),
      {.resume = kChangesSamples, .record = InRecord::kAlways}};
  Integer seq_len{this, flag("seq-len", "N", kOfData,
      "The maximum number of tokens in a sample (default: 2048 for plain text and for --packing; "
      "chats are not truncated)"),
      {.bounds = {.least = 2, .most = 1 << 24}, .resume = kChangesSamples}};
  Choice<> too_long{this, flag("too-long", "cut|drop", kOfData,
      "Truncate (cut) or skip (drop) the chats and completions that are too long (default: cut if "
      "--seq-len is given, else stop with an error)"),
      {.resume = kChangesSamples}};
  Switch cut_texts{this, flag("cut-texts", "", kOfData,
      "Treat a record's text that is too long as a chat is treated, instead of splitting it into "
      "several samples"),
      {.resume = kChangesSamples}};
  Choice<TrainOn> train_on{this, flag("train-on", "answers|whole-chats|all", kOfData,
      "Which tokens count in the loss: only the answers, all but a record's separate prompt as in "
      "TRL, or all tokens"),
      {.fallback = "answers", .resume = kChangesSamples}};
  Switch no_shuffle{this, flag("no-shuffle", "", kTrain,
      "Train on the samples in file order, without shuffling"),
      {.resume = kChangesSamples, .record = InRecord::kAlways}};

  Choice<ObjectiveKind> objective{this, flag("objective", "sft|dpo|ipo|simpo|grpo|distill|apo_zero", kOfData,
      "What the model learns from: given answers (sft), pairs of chosen and rejected answers (dpo, "
      "ipo, simpo, apo_zero), rewards for its own answers (grpo), or a teacher's distribution (distill)"),
      {.fallback = "sft", .choices = {"sft", "dpo", "ipo", "simpo", "grpo", "distill", "apo_zero"},
       .resume = kUntilFinished}};
  Number beta{this, flag("beta", "B", kBatched,
      "The beta of the DPO, IPO or SimPO loss, which scales the implicit rewards (default 0.1, or "
      "2 for simpo). For GRPO, the weight of the KL term (default 0)"),
      {.resume = kUntilFinished}};
  Number simpo_gamma{this, flag("simpo-gamma", "MARGIN", kBatched,
      "SimPO's target margin between the chosen and the rejected answer's rewards"),
      {.fallback = 0.5, .resume = kUntilFinished}};
  Text reference{this, flag("reference", "DIR|org/name", kBatched,
      "The reference model for DPO, IPO and GRPO's KL term (default: the model that training starts "
      "from)"),
      {.resume = kUntilFinished, .hosts = kOwnPath}};
  Switch no_shared_prefixes{this, flag("no-shared-prefixes", "", kBatched,
      "Compute a prompt again for each of its answers, instead of once for all of them")};

  Texts reward{this, flag("reward", "REWARD...", kTrain,
      "GRPO's rewards, which are added up. Each is exact, number, regex:PATTERN, or "
      "FILE.py:FUNCTION for a function with TRL's signature"),
      {.resume = kUntilFinished, .hosts = kOwn}};
  Verbatims reward_weights{this, flag("reward-weights", "WEIGHT...", kTrain,
      "A factor for each entry of --reward (default: all 1)"),
      {.resume = kUntilFinished}};
  Time reward_timeout{this, flag("reward-timeout", "TIME", kTrain,
      "How long one call of a Python reward may take"),
      {.fallback = "10m", .resume = kUntilFinishedHere}};
  Choice<PolicyOptions::Normalisation> loss_type{this, flag("loss-type", "dapo|dr_grpo|grpo", kTrain,
      "What divides GRPO's summed loss: the step's answer tokens (dapo), the answers times "
      "--max-new-tokens (dr_grpo), or each answer's own tokens and then the answers (grpo)"),
      {.fallback = "dapo", .choices = {"dapo", "dr_grpo", "grpo"}, .resume = kUntilFinished}};
  Choice<PolicyOptions::Scaling> scale_rewards{this, flag("scale-rewards", "group|batch|none", kTrain,
      "Divide each advantage by the standard deviation of its prompt's rewards, by that of the "
      "step's, or by nothing"),
      {.fallback = "group", .choices = {"group", "batch", "none"}, .resume = kUntilFinished}};
  Integer num_iterations{this, flag("num-iterations", "N", kTrain,
      "The number of optimizer steps on each batch of answers"),
      {.fallback = 1, .bounds = {.least = 1, .most = 1 << 10}, .resume = kUntilFinished}};
  Number clip_below{this, flag("epsilon", "E", kTrain,
      "With --num-iterations, a token's probability ratio is clipped to within this much of 1"),
      {.fallback = 0.2, .bounds = kPositive, .resume = kUntilFinished}};
  Number clip_above{this, flag("epsilon-high", "E", kTrain,
      "Another bound for ratios above 1 (default: --epsilon)"),
      {.bounds = kPositive, .resume = kUntilFinished}};
  Switch mask_truncated_completions{this, flag("mask-truncated-completions", "", kTrain,
      "Leave the answers that --max-new-tokens cut off out of the loss"),
      {.resume = kUntilFinished}};
  Switch log_completions{this, flag("log-completions", "", kTrain,
      "Write every answer that the model generates for a step to completions.jsonl in --output"),
      {.resume = kUntilFinishedHere}};

  Text teacher{this, flag("teacher", "DIR|org/name", kTrain,
      "The model that --objective distill learns from. It must have the same tokens"),
      {.resume = kUntilFinished, .hosts = kOwnPath}};
  Choice<> quantize_teacher{this, flag("quantize-teacher", "nf4", kTrain,
      "Quantise the teacher's linear weights to 4-bit NF4"),
      {.choices = {"nf4", "none"}, .resume = kUntilFinished}};
  Choice<> divergence{this, flag("divergence", "forward|reverse", kTrain,
      "Distillation's loss: KL(teacher || student), or the reverse"),
      {.fallback = "forward", .choices = {"forward", "reverse"}, .resume = kUntilFinished}};
  Switch on_policy{this, flag("on-policy", "", kTrain | command::kData,
      "Distil on the student's own answers to the data's prompts"),
      {.resume = kChangesSamples}};

  Texts eval_data{this, flag("eval-data", "FILE...", kTrain,
      "A validation set, evaluated before and after training. It takes the same forms as --data"),
      {.hosts = kOwnPath}};
  Number eval_split{this, flag("eval-split", "FRACTION", kTrain,
      "Hold out this fraction of --data as the validation set, in place of --eval-data. A "
      "record's content decides whether it is held out"),
      {.bounds = {.most = 1, .open_below = true, .open_above = true}, .resume = kChangesSamples}};
  Period eval_steps{this, flag("eval-steps", "N|epoch", kTrain,
      "Also evaluate the validation set this often, written as for --save-steps (default with "
      "--keep-best or --patience: --save-steps, else a tenth of the run)")};
  Switch keep_best{this, flag("keep-best", "", kTrain,
      "Keep the checkpoint with the lowest validation loss or the highest reward, and export it as the final model"),
      {.resume = kUntilFinished, .record = InRecord::kAlways}};
  Integer patience{this, flag("patience", "N", kTrain,
      "Stop early once N evaluations in a row have not improved the validation loss or reward"),
      {.bounds = kFromOne}};

  Text output{this, flag("output", "PATH", kTrain | command::kGenerate,
      "The folder for the trained model, the checkpoints and the metrics. For generate, the JSON "
      "Lines file for the answers to --data"),
      {.hosts = kOwnPath}};
  Switch overwrite{this, flag("overwrite", "", kTrain | command::kGenerate,
      "Replace an earlier run, or earlier answers, at --output"),
      {.record = InRecord::kNever}};
  Precision export_dtype{this, flag("export-dtype", "bf16|fp16|fp32", kTrain,
      "The dtype of the exported model (default: that of --model, or the training dtype if that "
      "is more precise)"),
      {.resume = kUntilExported}};
  Switch no_export{this, flag("no-export", "", kTrain,
      "Do not export the trained model at the end of the run"),
      {.record = InRecord::kAlways}};
  Period save_steps{this, flag("save-steps", "N|epoch", kTrain,
      "Save a checkpoint every N steps or every epoch, and after the last step, in place of the "
      "automatic checkpoints. A value below 1 is a fraction of all steps")};
  Time save_interval{this, flag("save-interval", "TIME", kTrain,
      "Save an automatic checkpoint after this much time or after 500 steps, whichever comes "
      "first"),
      {.fallback = "30m"}};
  Integer keep_last{this, flag("keep-last", "N", kTrain, "Keep only the newest N checkpoints"),
      {.bounds = kFromOne}};
  Text resume{this, flag("resume", "auto|PATH", kTrain,
      "Resume from zerotrain's checkpoint, with the settings that it records, or from DeepSpeed's. "
      "auto takes the newest complete checkpoint in --output, if there is one"),
      {.record = InRecord::kNever, .hosts = kOwnPath}};
  Switch restart_data{this, flag("restart-data", "", kTrain,
      "When resuming with different data or another seed, start from the beginning of the data"),
      {.record = InRecord::kNever}};
  Switch continue_data{this, flag("continue-data", "", kTrain,
      "When resuming with different data or another seed, continue at the same fraction of the "
      "epoch"),
      {.record = InRecord::kNever}};

  Text prompt{this, flag("prompt", "TEXT", command::kGenerate, "The text to continue")};
  Switch chat{this, flag("chat", "", kOfPrompts | command::kData,
      "Treat a prompt that is text as a user's message, and answer it through the chat template"),
      {.resume = kChangesSamples}};
  Text system{this, flag("system", "TEXT", kOfSampling | command::kData,
      "A system message to begin the chat with"),
      {.resume = kChangesSamples}};
  Choice<Scorer> metric{this, flag("metric", "exact|number", command::kEval,
      "Generate answers, and score them against each record's own: by their whole text, or by "
      "their final number"),
      {.choices = {"exact", "number"}}};
  Switch plans_generation{this, flag("generate", "", command::kPlan,
      "Plan generate instead of train, for many prompts of --seq-len tokens"),
      {.record = InRecord::kNever}};
  Integer max_new_tokens{this, flag("max-new-tokens", "N", kOfSampling,
      "The maximum number of tokens to generate (default: the model's generation_config.json, else "
      "128, or 2048 for an answer in a chat; in training, 512)"),
      {.bounds = {.least = 1, .most = INT32_MAX}, .resume = kUntilFinished}};
  Integer num_generations{this, flag("num-generations", "N", kOfPrompts,
      "How many answers to sample for each prompt (default 1, or 8 for GRPO)"),
      {.bounds = {.least = 1, .most = 1 << 20}, .resume = kUntilFinished}};
  Number temperature{this, flag("temperature", "T", kOfSampling,
      "The sampling temperature; 0 is greedy (default: the model's generation_config.json, else "
      "greedy, or 1 with another flag that needs sampling). In training it is 1 by default, "
      "and also divides the logits in the loss"),
      {.resume = kUntilFinished}};
  Integer top_k{this, flag("top-k", "N", kOfSampling,
      "Sample only from the N most probable tokens; 0 takes all"),
      {.resume = kUntilFinished}};
  Number top_p{this, flag("top-p", "P", kOfSampling,
      "Nucleus sampling: sample only from the most probable tokens whose probabilities add up to "
      "P"),
      {.bounds = {.most = 1, .open_below = true}, .resume = kUntilFinished}};
  Number min_p{this, flag("min-p", "P", kOfSampling,
      "Sample only from the tokens that are at least P times as probable as the most probable one"),
      {.bounds = {.most = 1}, .resume = kUntilFinished}};
  Number repetition_penalty{this, flag("repetition-penalty", "R", kOfSampling,
      "Make the tokens of the prompt and of the answer so far less likely, as transformers does; 1 "
      "changes nothing"),
      {.bounds = {.least = 1e-3, .most = 1e3}, .resume = kUntilFinished}};
  Texts stop{this, flag("stop", "TEXT...", kOfSampling,
      "End an answer before any of these texts"),
      {.resume = kUntilFinished}};
  Integer max_sequences{this, flag("max-sequences", "N", kOfPrompts,
      "The most answers that a rank, or at stage 3 a group of ranks, works on at once (default: "
      "chosen from the free memory)"),
      {.bounds = {.least = 1, .most = 1 << 20}}};
  Integer cache_tokens{this, flag("cache-tokens", "N", kOfPrompts,
      "The most tokens in the KV cache (default: chosen from the free memory)"),
      {.bounds = kFromOne}};

  Precision dtype{this, flag("dtype", "bf16|fp16|fp32", kAll,
      "The dtype to compute in. It overrides the config's bf16, fp16 and torch_autocast"),
      {.resume = kUntilFinishedHere, .record = InRecord::kNever}};
  Integer seed{this, flag("seed", "N", kAll,
      "The random seed for shuffling, weight initialisation and sampling"),
      {.fallback = 42, .resume = kChangesSamples}};
  Integer micro_batch{this, key("train_micro_batch_size_per_gpu", flag("micro-batch", "N", kBatched,
      "The micro-batch size on each rank. The batch size is this times --grad-accum times the ranks. "
      "With memory left over, several micro-batches run as one pass (see --pass-tokens)")),
      {.bounds = kBatchFactor}};
  Integer grad_accum{this, key("gradient_accumulation_steps", flag("grad-accum", "N", kTrain,
      "Gradient accumulation: the number of micro-batches on each rank in an optimizer step")),
      {.bounds = kBatchFactor}};
  Integer global_batch{this, key("train_batch_size",
      "The global batch size: micro-batch size x accumulation steps x data-parallel ranks. A size "
      "that is missing is derived from the others, or is 1"),
      {.bounds = {.least = 1, .most = 1 << 30}, .resume = kUntilFinishedHere}};
  Integer pass_tokens{this, flag("pass-tokens", "N", kAll,
      "The maximum number of tokens that a rank puts through the model in one pass (a forward and "
      "its backward). 0 runs each micro-batch as its own pass (default: chosen from the free "
      "memory)")};
  Integer tile_tokens{this, flag("tile-tokens", "N", kTrain,
      "With --recompute, the maximum number of tokens in a tile, which is the part of a pass that "
      "a layer computes at once (default: chosen from the free memory)"),
      {.bounds = kFromOne}};
  Integer head_rows{this, flag("head-rows", "N", kTrain,
      "The maximum number of tokens whose logits the LM head computes at once (default: 512 or "
      "more; on a GPU, chosen from the free memory)"),
      {.bounds = {.least = 1, .most = 1 << 20}}};
  Integer max_steps{this, flag("max-steps", "N", kTrain,
      "The number of optimizer steps, over as many epochs as they take. It overrides --epochs")};
  Number epochs{this, flag("epochs", "N", kTrain,
      "The number of epochs to train for, which may be fractional"),
      {.fallback = 1, .bounds = {.most = 1e9, .open_below = true}}};
  Number lr{this, key("optimizer.params.lr", flag("lr", "RATE", kTrain,
      "The peak learning rate. For preference training and GRPO it defaults to 1e-6, or to 1e-5 "
      "with LoRA, instead of the usual value")),
      of({}, 5e-5)};
  Choice<> scheduler_type{this, key("scheduler.type", flag("scheduler", "cosine|linear|constant", kTrain,
      "The learning-rate schedule: one of these three of the Trainer's, or a DeepSpeed scheduler "
      "such as WarmupDecayLR (default: a constant learning rate)")),
      {.choices = with_the_trainers({"WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "LRRangeTest", "OneCycle"}),
       .resume = kUntilFinished}};
  Number warmup_steps{this, key("scheduler.params.warmup_num_steps", flag("warmup-steps", "N", kTrain,
      "The number of learning-rate warm-up steps. A value below 1 is a fraction of all steps")),
      of(with_the_trainers(warmups()), nullptr)};
  Number weight_decay{this, key("optimizer.params.weight_decay", flag("weight-decay", "RATE", kTrain,
      "The optimizer's weight decay (default 0, or 0.01 with torch_adam)")),
      of({}, nullptr)};
  Switch spare_biases_and_norms{this, flag("spare-biases-and-norms", "", kTrain,
      "Exclude biases and norm weights from weight decay, as the Trainer does (the default if the "
      "config has no optimizer section)"),
      {.resume = kUntilFinished}};
  Switch no_dropout{this, flag("no-dropout", "", kTrain,
      "Turn off the model's dropout and LoRA dropout"),
      {.resume = kUntilFinished, .record = InRecord::kAlways}};
  Number router_aux_loss{this, flag("router-aux-loss", "WEIGHT", kTrain,
      "The coefficient of an MoE model's load-balancing loss (default: from the model's "
      "config.json)"),
      {.resume = kUntilFinished}};

  Integer lora_rank{this, flag("lora-rank", "N", kTrain,
      "Train LoRA adapters of this rank, and freeze the base model"),
      {.bounds = {.least = 1, .most = 1 << 16}, .resume = kNever}};
  Number lora_alpha{this, flag("lora-alpha", "ALPHA", kTrain,
      "LoRA's alpha: an adapter's output is scaled by alpha / rank (default: twice the rank)"),
      {.bounds = kPositive, .resume = kNever}};
  Verbatims lora_targets{this, flag("lora-targets", "MODULE...", kTrain,
      "The modules that get LoRA adapters, as in q_proj,v_proj, or peft for those that PEFT would "
      "choose (default: every linear module of the layers)"),
      {.resume = kNever}};
  Switch use_rslora{this, flag("use-rslora", "", kTrain,
      "Rank-stabilised LoRA: divide alpha by the square root of the rank"),
      {.resume = kNever}};
  Number lora_dropout{this, flag("lora-dropout", "RATE", kTrain,
      "The dropout probability for the LoRA adapters' inputs (default 0, or that of a loaded "
      "adapter)"),
      {.bounds = kBelowOne, .resume = kUntilFinished}};
  Verbatims modules_to_save{this, flag("modules-to-save", "MODULE...", kTrain,
      "With LoRA, modules to train in full and save with the adapter, as in lm_head"),
      {.resume = kNever}};
  Verbatims trainable_tokens{this, flag("trainable-tokens", "none|ID...", kTrain,
      "With LoRA, token ids whose rows of the embedding and the LM head are trained too (default: "
      "the special tokens of a chat template that is new to the model)"),
      {.resume = kNever}};
  Texts freeze{this, flag("freeze", "REGEX...", kTrain,
      "Freeze the parameters whose names contain a match of any of these regular expressions"),
      {.resume = kNever}};

  Choice<> quantize_base{this, flag("quantize-base", "nf4", kAll,
      "Quantise the layers' frozen linear weights to 4-bit NF4. With --lora-rank, this is QLoRA"),
      {.choices = {"nf4", "none"}, .resume = kUntilFinished}};
  Switch fp8{this, flag("fp8", "", kTrain,
      "Run the matmuls of the layers' linear modules in FP8. It needs bf16, and a GPU of compute "
      "capability 8.9 or more"),
      {.resume = kUntilFinished}};
  Integer optimizer_bits{this, flag("optimizer-bits", "8|32", kTrain,
      "Keep the optimizer's moments in 8 bits, which halves its state (default: 32, unless the "
      "optimizer's name ends in 8bit)"),
      {.resume = kUntilFinishedHere}};
  Switch recompute{this, flag("recompute", "", kTrain,
      "Activation (gradient) checkpointing: recompute each layer in backward instead of keeping "
      "its activations"),
      {.record = InRecord::kAlways}};
  Choice<Recompute> recompute_level{this, flag("recompute-level", "none|elementwise|block", kTrain,
      "What activation checkpointing recomputes: nothing, only norms and activation functions "
      "(elementwise), or each layer as --recompute does (block)")};
  Switch auto_fit{this, flag("auto-fit", "", kTrain,
      "Switch to the fastest settings that fit and train the same model: the ZeRO stage, the "
      "parallelism, offload, recomputation and the micro-batch size"),
      {.record = InRecord::kAlways}};
  Switch no_fit_check{this, flag("no-fit-check", "", kAll,
      "Start even if the run is not expected to fit in memory"),
      {.record = InRecord::kAlways}};
  Choice<> gpu{this, flag("gpu", "NAME", command::kPlan,
      "Plan for this kind of GPU, such as h100, a100, l40s, rtx4090 or t4 (default: this machine)"),
      {.choices = gpu_names(), .record = InRecord::kNever}};
  Size gpu_memory{this, flag("gpu-memory", "SIZE", kAll,
      "The GPU memory that each rank may use, as in 24GB (default: what is free)"),
      {.hosts = kOwn}};
  Size host_memory{this, flag("host-memory", "SIZE", kAll,
      "The RAM that the ranks of a host may use together, as in 128GB (default: what is free)"),
      {.hosts = kOwn}};

  Integer stage{this, key("zero_optimization.stage", flag("stage", "0|1|2|3", kAll,
      "The ZeRO stage: 1 shards the optimizer state, 2 the gradients too, and 3 the weights too. "
      "Without --config the default is 3, and with a config that names no stage it is 0")),
      {.fallback = 0, .bounds = {.most = 3}}};
  Integer shard_size{this, key("zero_optimization.mics_shard_size", flag("shard-size", "N", kAll,
      "Hybrid sharding: shard within groups of N data-parallel ranks, such as one host's, and "
      "replicate across the groups (default: shard across all ranks)")),
      {.bounds = {.least = -1, .most = kRanks.most}}};
  Integer nproc{this, flag("nproc", "N", kOfLaunch,
      "The number of ranks (processes) on this host (default: one for each visible GPU, else 1)"),
      {.bounds = kRanks}};
  Choice<DeviceChoice> device{this, flag("device", "auto|cuda|cpu", kAll,
      "The device that the ranks compute on. auto takes GPUs if any are visible"),
      {.fallback = "auto"}};
  Integer threads{this, flag("threads", "N", kAll,
      "The number of CPU threads for each rank (default: the cores, divided among the host's "
      "ranks)"),
      {.bounds = kRanks, .hosts = kOwn}};
  Choice<Backend> backend{this, flag("backend", "auto|nccl|gloo|shm", kAll,
      "The communication backend. shm is zerotrain's shared-memory transport within a host"),
      {.fallback = "auto", .choices = {"auto", "shm", "gloo", "nccl"}}};
  Verbatims include{this, flag("include", "N,N", kOfLaunch,
      "Use only these GPUs, numbered as nvidia-smi shows them. With --hostfile, use only these "
      "hosts and GPUs, as in host1@host2:0,2")};
  Verbatims exclude{this, flag("exclude", "N,N", kOfLaunch,
      "Use all but these GPUs, or with --hostfile all but these hosts and GPUs. They are written "
      "as for --include")};
  Switch auto_free_gpus{this, flag("auto-free-gpus", "", kOfLaunch,
      "Use only the GPUs that are idle (see --free-gpu-mem-mb). AUTO_FREE_GPUS=1 does the same")};
  Integer free_gpu_mem_mb{this, flag("free-gpu-mem-mb", "MIB", kOfLaunch,
      "With --auto-free-gpus, a GPU counts as idle if less than this many MiB are in use. "
      "FREE_GPU_MEM_MB also sets it"),
      {.fallback = 500, .bounds = {.least = 1, .most = 1 << 30}}};
  Time wait_for_gpus{this, flag("wait-for-gpus", "TIME", kOfLaunch,
      "Wait up to this long for enough idle GPUs, as in 2h. It implies --auto-free-gpus")};
  Switch dry_run{this, flag("dry-run", "", kOfLaunch,
      "Show which GPU each rank would use, and exit without starting any")};

  Integer nnodes{this, flag("nnodes", "N", kOfLaunch,
      "The number of hosts (nodes) in the job. Without --hostfile, run the command on each of "
      "them"),
      {.fallback = 1, .bounds = kRanks}};
  // `chat` reads standard input, which does not reach a host that ssh has started.
  Text hostfile{this, flag("hostfile", "FILE", kOfLaunch & ~command::kChat,
      "Start the job over ssh on the hosts in this file, which has DeepSpeed's lines such as "
      "`host1 slots=8`")};
  Integer ssh_port{this, flag("ssh-port", "PORT", kOfLaunch & ~command::kChat,
      "The port at which ssh reaches the hosts of --hostfile (default: as ssh is configured)"),
      {.bounds = {.least = 1, .most = 65535}}};
  Integer node_rank{this, flag("node-rank", "N", kOfLaunch,
      "This host's index among the --nnodes hosts, from 0")};
  Text master_addr{this, flag("master-addr", "HOST", kOfLaunch,
      "The address of the host with --node-rank 0")};
  Integer master_port{this, flag("master-port", "PORT", kOfLaunch,
      "The rendezvous port on host 0 (default: a free port, or 29500 with several hosts)"),
      {.bounds = {.most = 65535}}};
  Time join_timeout{this, flag("join-timeout", "TIME", kOfLaunch,
      "How long to wait at start-up for all ranks to join"),
      {.fallback = "10m"}};
  Time timeout{this, flag("timeout", "TIME", kOfLaunch,
      "How long ranks wait while none of them makes progress, before the job fails as stuck"),
      {.fallback = "10m"}};
  Time heartbeat_timeout{this, flag("heartbeat-timeout", "TIME", kOfLaunch,
      "How long another host may send no heartbeat before the job fails"),
      {.fallback = "6s"}};
  Integer max_restarts{this, flag("max-restarts", "N", kTrain | command::kLaunch,
      "After a rank fails, resume from the last checkpoint up to N times"),
      {.fallback = 0, .bounds = {.most = 1e6}}};

  Verbatims report_to{this, flag("report-to", "wandb|mlflow...", kTrain,
      "Also log the metrics to Weights & Biases or MLflow, through their Python clients")};
  Text trace{this, flag("trace", "FILE", kTrain,
      "Write a timeline of every rank's streams to this file, as a Chrome trace for Perfetto"),
      {.record = InRecord::kNever}};
  Number peak_tflops{this, flag("peak-tflops", "RATE", kTrain,
      "One rank's peak TFLOP/s, which MFU is measured against (default: the GPU's published peak, "
      "else the measured speed of a large matmul)"),
      {.bounds = kPositive, .hosts = kOwn}};

  Switch share_gpus{this, flag("share-gpus", "", kAll,
      "Allow several ranks on one GPU, which is slow")};
  Choice<AttentionChoice> attention{this, flag("attention", "auto|flash|cudnn", kTrain,
      "The GPU attention kernel for samples of equal length. auto times both at start-up and "
      "takes the faster"),
      {.fallback = "auto", .choices = {"auto", "flash", "cudnn"}}};
  Switch no_fused_kernels{this, flag("no-fused-kernels", "", kAll,
      "Replace every fused kernel with its plain ATen reference implementation"),
      {.record = InRecord::kAlways}};
  Integer stress_streams{this, flag("stress-streams", "SEED", kAll,
      "On CPU ranks, expose races: delay streams at random from this seed, and poison released "
      "buffers")};
  Size throttle_copies{this, flag("throttle-copies", "SIZE", kTrain,
      "On CPU ranks, limit offload copies to the host to this many bytes a second")};
  Switch blocking_copies{this, flag("blocking-copies", "", kTrain,
      "Wait for each offload copy to the host, instead of overlapping it with compute")};

  // DeepSpeed's keys that have no flag.

  Switch bf16{this, key("bf16.enabled",
      "Compute in bf16. \"auto\" does so if the device supports bf16 and the model's dtype allows "
      "it"),
      {.resume = kUntilFinishedHere}};
  Switch bf16_masters{this, key("bf16.bf16_master_weights_and_grads",
      "Keep the master weights and the accumulated gradients in bf16 instead of fp32"),
      {.resume = kUntilFinishedHere}};
  Switch bf16_moments{this, key("bf16.bf16_optimizer_states",
      "Keep the optimizer's moments in bf16 instead of fp32"),
      {.resume = kUntilFinishedHere}};
  Switch fp16{this, key("fp16.enabled",
      "Compute in fp16, with loss scaling. \"auto\" does so on a GPU where bf16 is not chosen, "
      "unless the model is in fp32"),
      {.resume = kUntilFinishedHere}};
  Switch autocast{this, key("torch_autocast.enabled",
      "Compute in torch_autocast.dtype, with fp32 master weights"),
      {.resume = kUntilFinishedHere, .record = InRecord::kNever}};
  Precision autocast_dtype{this, key("torch_autocast.dtype",
      "The dtype that torch_autocast computes in (default, as in PyTorch: fp16 on a GPU and bf16 "
      "on a CPU)"),
      {.resume = kUntilFinishedHere, .record = InRecord::kNever}};
  Number loss_scale{this, key("fp16.loss_scale",
      "A fixed loss scale; 0 selects dynamic loss scaling"),
      {.fallback = 0, .resume = kUntilFinishedHere}};
  Integer initial_scale_power{this, key("fp16.initial_scale_power",
      "The dynamic loss scale starts at 2 to this power"),
      {.fallback = 16, .bounds = {.most = 64}, .resume = kUntilFinishedHere}};
  Number min_loss_scale{this, key("fp16.min_loss_scale",
      "The minimum of the dynamic loss scale"),
      {.fallback = 1, .resume = kUntilFinishedHere}};
  Integer loss_scale_window{this, key("fp16.loss_scale_window",
      "The number of steps without an overflow after which the loss scale doubles"),
      {.fallback = 1000, .bounds = kFromOne, .resume = kUntilFinishedHere}};
  Integer hysteresis{this, key("fp16.hysteresis",
      "The number of overflows at which the loss scale is first halved"),
      {.fallback = 2, .resume = kUntilFinishedHere}};
  Switch consecutive_hysteresis{this, key("fp16.consecutive_hysteresis",
      "Reset the count of fp16.hysteresis after each step without an overflow"),
      {.resume = kUntilFinishedHere}};
  Precision communication_dtype{this, key("communication_data_type",
      "The dtype in which gradients are reduced across ranks (default: the training dtype; but "
      "fp32 for bf16 training on more than 32 data-parallel ranks)")};
  Precision grad_accum_dtype{this, key("data_types.grad_accum_dtype",
      "The dtype in which gradients are accumulated over micro-batches (default: fp32 if that "
      "fits in memory, else the training dtype)")};
  Number gradient_clipping{this, key("gradient_clipping",
      "The maximum global gradient norm; 0 turns clipping off"),
      {.fallback = 1, .resume = kUntilFinished, .record = InRecord::kAlways}};

  Section optimizer{this, key("optimizer", "")};
  Choice<> optimizer_type{this, key("optimizer.type",
      "The optimizer. The names that end in 8bit are AdamW with --optimizer-bits 8. A resumed run "
      "can switch only between the kinds of Adam"),
      {.fallback = "AdamW", .choices = adams({"Lion", "SGD"}), .resume = kUntilFinished}};
  Structure betas{this, key("optimizer.params.betas",
      "The decay rates of the optimizer's moments"),
      of(adams({"Lion"}), {0.9, 0.999})};
  Number epsilon{this, key("optimizer.params.eps",
      "The epsilon that is added to the update's denominator"),
      of(adams(), 1e-8, kPositive)};
  Switch bias_correction{this, key("optimizer.params.bias_correction",
      "Apply bias correction to the moments"),
      of(adams(), true)};
  Switch adam_w_mode{this, key("optimizer.params.adam_w_mode",
      "Give the type Adam decoupled weight decay, as AdamW has"),
      of(adams(), true)};
  Switch torch_adam{this, key("optimizer.params.torch_adam",
      "Make decoupled weight decay default to 0.01, as in torch.optim.AdamW"),
      of(adams(), false)};
  Number momentum{this, key("optimizer.params.momentum",
      "The momentum factor, as in torch.optim.SGD"),
      of({"SGD"}, 0, kBelowOne)};
  Number dampening{this, key("optimizer.params.dampening",
      "The dampening of the momentum, as in torch.optim.SGD"),
      of({"SGD"}, 0, kBelowOne)};
  Switch nesterov{this, key("optimizer.params.nesterov",
      "Use Nesterov momentum, as in torch.optim.SGD"), of({"SGD"}, false)};

  Section scheduler{this, key("scheduler", "")};
  Integer last_batch_iteration{this, key("scheduler.params.last_batch_iteration",
      "Start the schedule after this step, instead of at its beginning"),
      of({}, -1, {.least = -1})};
  Choice<> warmup_type{this, key("scheduler.params.warmup_type",
      "The shape of the warm-up curve"),
      {.fallback = "log", .choices = {"log", "linear"}, .types = warmups(), .resume = kUntilFinished}};
  Number warmup_min_lr{this, key("scheduler.params.warmup_min_lr",
      "The learning rate at the start of the warm-up"),
      of({"WarmupLR", "WarmupDecayLR"}, 0)};
  Number warmup_max_lr{this, key("scheduler.params.warmup_max_lr",
      "The learning rate at the end of the warm-up (default: the optimizer's lr)"),
      of({"WarmupLR", "WarmupDecayLR"}, nullptr)};
  Integer total_num_steps{this, key("scheduler.params.total_num_steps",
      "The step at which the learning rate's decay ends (default: the run's last step)"),
      of({"WarmupDecayLR", "WarmupCosineLR", "cosine", "linear"}, nullptr)};
  Number min_lr_rate{this, key("scheduler.params.min_lr_rate",
      "The learning rate at the end of the decay, as a fraction of the peak"),
      of({"cosine", "linear"}, 0, {.most = 1})};
  Number warmup_min_ratio{this, key("scheduler.params.warmup_min_ratio",
      "The learning rate at the start of the warm-up, as a fraction of the peak"),
      of({"WarmupCosineLR"}, 0)};
  Number cos_min_ratio{this, key("scheduler.params.cos_min_ratio",
      "The learning rate at the end of the decay, as a fraction of the peak"),
      of({"WarmupCosineLR"}, 1e-4)};
  Number range_min_lr{this, key("scheduler.params.lr_range_test_min_lr",
      "The initial learning rate (default: the optimizer's lr)"),
      of({"LRRangeTest"}, nullptr)};
  Number range_step_size{this, key("scheduler.params.lr_range_test_step_size",
      "The number of steps in each interval of the range test"),
      of({"LRRangeTest"}, 2000, kPositive)};
  Number range_step_rate{this, key("scheduler.params.lr_range_test_step_rate",
      "How much the learning rate grows in each interval, as a multiple of its initial value"),
      of({"LRRangeTest"}, 1)};
  Switch range_staircase{this, key("scheduler.params.lr_range_test_staircase",
      "Raise the learning rate only at the end of each interval, instead of at every step"),
      of({"LRRangeTest"}, false)};
  Number cycle_min_lr{this, key("scheduler.params.cycle_min_lr",
      "The learning rate at the start and the end of the cycle; required"),
      of({"OneCycle"}, nullptr)};
  Number cycle_max_lr{this, key("scheduler.params.cycle_max_lr",
      "The learning rate at the peak of the cycle (default: the optimizer's lr)"),
      of({"OneCycle"}, nullptr)};
  Number cycle_rise{this, key("scheduler.params.cycle_first_step_size",
      "The number of steps over which the learning rate rises"),
      of({"OneCycle"}, 2000, kPositive)};
  Number cycle_fall{this, key("scheduler.params.cycle_second_step_size",
      "The number of steps over which the learning rate falls (default: cycle_first_step_size)"),
      of({"OneCycle"}, nullptr)};
  Number cycle_rise_stairs{this, key("scheduler.params.cycle_first_stair_count",
      "The number of stairs in which the learning rate rises; 0 makes the rise smooth"),
      of({"OneCycle"}, 0)};
  Number cycle_fall_stairs{this, key("scheduler.params.cycle_second_stair_count",
      "The number of stairs in which the learning rate falls (default: cycle_first_stair_count)"),
      of({"OneCycle"}, nullptr)};
  Number decay_step_size{this, key("scheduler.params.decay_step_size",
      "The number of steps in each interval of the decay that follows the cycle"),
      of({"OneCycle"}, 0)};
  Number decay_lr_rate{this, key("scheduler.params.decay_lr_rate",
      "After the cycle, the learning rate is divided by 1 + decay_lr_rate x the intervals so far"),
      of({"OneCycle"}, 0)};
  Switch cycle_momentum{this, key("scheduler.params.cycle_momentum",
      "Cycle the momentum (beta1) in the opposite direction to the learning rate"),
      of({"OneCycle"}, true)};
  Number cycle_min_mom{this, key("scheduler.params.cycle_min_mom",
      "The lowest momentum of the cycle"),
      of({"OneCycle"}, 0.8, kBelowOne)};
  Number cycle_max_mom{this, key("scheduler.params.cycle_max_mom",
      "The highest momentum of the cycle"),
      of({"OneCycle"}, 0.9, kBelowOne)};
  Number decay_mom_rate{this, key("scheduler.params.decay_mom_rate",
      "After the cycle, the momentum is multiplied by 1 + decay_mom_rate x the intervals so far"),
      of({"OneCycle"}, 0)};

  Integer reduce_bucket{this, key("zero_optimization.reduce_bucket_size",
      "The maximum number of elements in a collective; the smaller of this and "
      "allgather_bucket_size applies. \"auto\" is the hidden size squared"),
      {.fallback = 500'000'000, .bounds = kFromOne}};
  Integer gather_bucket{this, key("zero_optimization.allgather_bucket_size",
      "The maximum number of elements in a collective; the smaller of this and reduce_bucket_size "
      "applies"),
      {.fallback = 500'000'000, .bounds = kFromOne}};
  Integer live_parameters{this, key("zero_optimization.stage3_max_live_parameters",
      "The maximum number of parameters that stay gathered between uses at stage 3, as far as "
      "memory allows (default 0; \"auto\" is 1e9)")};
  Choice<Memory> optimizer_device{this, key("zero_optimization.offload_optimizer.device",
      "Offload the optimizer state to RAM (cpu) or to disk (nvme)"),
      {.fallback = "none", .choices = {"none", "cpu", "nvme"}}};
  Text optimizer_folder{this, key("zero_optimization.offload_optimizer.nvme_path",
      "The folder for optimizer state that is offloaded to disk (default: the --output folder)"),
      {.hosts = kOwn}};
  Switch optimizer_pinned{this, key("zero_optimization.offload_optimizer.pin_memory",
      "Use pinned host memory for the copies of optimizer offload"),
      {.fallback = true}};
  Choice<Memory> weights_device{this, key("zero_optimization.offload_param.device",
      "At stage 3, offload the weights to RAM (cpu) or to disk (nvme)"),
      {.fallback = "none", .choices = {"none", "cpu", "nvme"}}};
  Text weights_folder{this, key("zero_optimization.offload_param.nvme_path",
      "The folder for weights that are offloaded to disk (default: the --output folder)"),
      {.hosts = kOwn}};
  Switch weights_pinned{this, key("zero_optimization.offload_param.pin_memory",
      "Use pinned host memory for the copies of weight offload"),
      {.fallback = true}};
  Switch cpu_checkpointing{this, key("activation_checkpointing.cpu_checkpointing",
      "Turn on --recompute, and offload each layer's saved input to RAM")};

  Section tensor_parallel{this, key("tensor_parallel", "")};
  Integer tensor_size{this, key("tensor_parallel.autotp_size",
      "The tensor-parallel size: the number of ranks that each layer is divided across"),
      {.fallback = 1, .bounds = {.most = kRanks.most}}};
  Integer grain{this, key("tensor_parallel.tp_grain_size",
      "Tensor parallelism divides a dimension at multiples of this size (default: "
      "tensor_parallel.tp.tp_grain_size)"),
      {.bounds = kFromOne}};
  Integer inner_grain{this, key("tensor_parallel.tp.tp_grain_size",
      "Another key for tensor_parallel.tp_grain_size, which wins if both are given"),
      {.fallback = 64, .bounds = kFromOne}};
  Structure layer_specs{this, key("tensor_parallel.partition_config.layer_specs",
      "Tensor-parallel rules: each has patterns of weight names, and a partition_type of column, "
      "row or skip")};
  Switch use_default_specs{this, key("tensor_parallel.partition_config.use_default_specs",
      "Partition the weights that match no layer spec in the default way, instead of replicating "
      "them"),
      {.fallback = true}};

  Integer sequence_size{this, key("sequence_parallel_size",
      "The sequence-parallel size: the number of ranks that each sample's tokens are divided "
      "across"),
      {.fallback = 1, .bounds = {.most = kRanks.most}}};
  Switch expert_parallel{this, key("expert_parallel.enabled",
      "Divide an MoE's experts across expert_parallel.autoep_size ranks, and send the tokens to "
      "them")};
  Integer expert_size{this, key("expert_parallel.autoep_size",
      "The expert-parallel size: the number of ranks that each layer's experts are divided across"),
      {.fallback = 1, .bounds = kRanks}};

  Switch wall_clock_breakdown{this, key("wall_clock_breakdown",
      "Add each step's time breakdown and MFU to the metrics")};
  Interval steps_per_print{this, key("steps_per_print",
      "Print a progress line every this many steps, or never with \"inf\"")};
  Switch tensorboard{this, key("tensorboard.enabled",
      "Write the metrics as TensorBoard event files")};
  Text tensorboard_folder{this, key("tensorboard.output_path",
      "The folder for TensorBoard's files (default: tensorboard in the --output folder)")};
  Text tensorboard_job{this, key("tensorboard.job_name",
      "The run's subfolder of tensorboard.output_path"),
      {.fallback = "DeepSpeedJobName"}};
  Switch csv_monitor{this, key("csv_monitor.enabled", "Write a CSV file for each metric")};
  Text csv_folder{this, key("csv_monitor.output_path",
      "The folder for the CSV files (default: csv_monitor in the --output folder)")};
  Text csv_job{this, key("csv_monitor.job_name",
      "The run's subfolder of csv_monitor.output_path"),
      {.fallback = "DeepSpeedJobName"}};
  Switch wandb{this, key("wandb.enabled", "Log to Weights & Biases, unless --report-to is none")};
  Text wandb_project{this, key("wandb.project",
      "The Weights & Biases project (default: WANDB_PROJECT, else zerotrain)")};
  Text wandb_group{this, key("wandb.group",
      "The Weights & Biases group of the run")};
  Text wandb_team{this, key("wandb.team",
      "The Weights & Biases entity (team) of the run")};

  // clang-format on
};

// The numbers of a list that commas or spaces separate. A word that is no number gives NaN.
std::vector<double> numbers_in(const RunConfig::Verbatims& list);

// A RunConfig in which no setting is given, for looking up the declarations.
const RunConfig& declared_settings();

}  // namespace zerotrain
