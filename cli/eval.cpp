#include "cli/command.h"
#include "cli/console.h"
#include "runtime/flags.h"

namespace zerotrain::cli {

Command eval_command() {
  return ranked_command(
      {"eval",
       "Measure a model's loss and perplexity",
       {{"--json", "", "Print the result as JSON"}}},
      command::kEval, [](const Invocation& invocation, Config config, Job& job, Console& console) {
        const Json result = evaluate(std::move(config), job, console);
        if (invocation.has("json")) return console.result_json(result);
        console.result(formatted("loss {:.4f}, perplexity {:.2f}, over {}",
                                 result["loss"].get<double>(), result["perplexity"].get<double>(),
                                 counted(result["target_tokens"], "token")));
      });
}

}  // namespace zerotrain::cli
