#include "command.h"

namespace zerotrain::cli {
namespace {

int run_consolidate(const Invocation& invocation) {
  Console console;
  Consolidation request{.checkpoint = invocation.text("checkpoint"),
                        .output = invocation.text("out"),
                        .overwrite = invocation.has("overwrite"),
                        .adapter_only = invocation.has("adapter-only")};
  if (invocation.has("model")) request.model = invocation.text("model");
  if (invocation.has("max-shard-size")) request.max_shard_size = invocation.text("max-shard-size");
  if (invocation.has("dtype")) request.dtype = invocation.text("dtype");
  if (invocation.has("revision")) request.revision = invocation.text("revision");
  consolidate(request, console);
  console.aside(formatted("the model is in {}", request.output.string()));
  return 0;
}

}  // namespace

Command consolidate_command() {
  return {
      "consolidate",
      "Merge a zerotrain or DeepSpeed checkpoint into a Hugging Face folder",
      {{"checkpoint", "DIR",
        "A checkpoint, a PEFT adapter, or a run's folder, which stands for its newest or best "
        "checkpoint"},
       {"out", "DIR", "The folder to write the model to"},
       {"--dtype", "bf16|fp16|fp32",
        "The dtype of the written model (default: the smallest that preserves what was trained)"},
       {"--model", "DIR|org/name",
        "The base model, if it has moved; or the model to take config.json and the tokenizer from"},
       {"--revision", "NAME",
        "The base model's branch, tag or commit on the hub (default: the one that the checkpoint "
        "or adapter records)"},
       {"--adapter-only", "", "Write a LoRA checkpoint as a PEFT adapter, instead of merging it"},
       {"--max-shard-size", "SIZE",
        "The maximum size of a weights file, unless one tensor is larger (default 5GB)"},
       {"--overwrite", "", "Replace a model that zerotrain wrote earlier in the output folder"}},
      run_consolidate};
}

}  // namespace zerotrain::cli
