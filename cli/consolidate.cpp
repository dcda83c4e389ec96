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
        "A checkpoint, a run's folder for its newest or best, or a PEFT adapter"},
       {"out", "DIR", "The folder to write"},
       {"--dtype", "bf16|fp16|fp32",
        "The result's precision (default: the smallest that keeps what was trained)"},
       {"--model", "DIR|org/name",
        "The base, if it has moved; or where config.json and the tokenizer come from"},
       {"--revision", "NAME",
        "The base's branch, tag or commit on the hub (default: the one that is recorded)"},
       {"--adapter-only", "", "Write a LoRA checkpoint as a PEFT adapter, instead of merging it"},
       {"--max-shard-size", "SIZE", "The largest file, unless one tensor is larger (default 5GB)"},
       {"--overwrite", "", "Replace a model that zerotrain wrote in the folder"}},
      run_consolidate};
}

}  // namespace zerotrain::cli
