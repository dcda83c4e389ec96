// What the commands that read a checkpoint do. They run in one process, with no GPU.
#pragma once

#include "checkpoint/export.h"
#include "core/json.h"
#include "core/log.h"

namespace zerotrain {

struct Consolidation {
  Path checkpoint;  // ours or DeepSpeed's, or a PEFT adapter
  Path output;
  std::optional<std::string> model;  // for config.json and the tokenizer, or as the base
  std::optional<DType> dtype;
  int64_t shard_bytes = kDefaultShardBytes;
  bool overwrite = false;
  bool adapter_only = false;  // of a LoRA checkpoint; otherwise the adapter is merged
};

// Streams the weights into a Hugging Face folder. Never opens the optimizer's moments.
void consolidate(const Consolidation& request, Log& log);

// Throws InputError if the checkpoint is damaged.
Json inspect_checkpoint(const Path& path, bool verify);

}  // namespace zerotrain
