#include "command.h"

namespace zerotrain::cli {

Command eval_command() {
  return ranked_command(
      {"eval",
       "Measure a model's loss on a dataset, or the share of its answers that are right",
       {{"--json", "", "Print the result as JSON"}}},
      command::kEval, [](const Invocation& invocation, World& world, Console& console) {
        const Json result = Json::parse(evaluate(world, invocation.settings(), console));
        if (invocation.has("json")) return console.result(result.dump(2));
        const auto number = [&](const char* key) {
          return result[key].is_null() ? NAN : result[key].get<double>();
        };
        if (result.contains("accuracy")) {
          const int64_t each = result["num_generations"];
          return console.result(formatted(
              "accuracy {:.1f}%, {}over {}{}", 100 * number("accuracy"),
              each > 1 ? formatted("pass@{} {:.1f}%, ", each, 100 * number("pass_at_n")) : "",
              counted(result["samples"], "prompt"), describe_cut_off(result)));
        }
        if (result.contains("reward_margin")) {
          return console.result(
              formatted("loss {:.4f}, reward margin {:.4f}, reward accuracy {:.1f}%, over {}",
                        number("loss"), number("reward_margin"), 100 * number("reward_accuracy"),
                        counted(result["samples"], "pair")));
        }
        console.result(formatted("loss {:.4f}, perplexity {:.2f}, over {}", number("loss"),
                                 number("perplexity"), counted(result["target_tokens"], "token")));
      });
}

}  // namespace zerotrain::cli
