#include "command.h"
#include "events.h"

namespace zerotrain::cli {

Command train_command() {
  return ranked_command(
      {"train", "Fine-tune a model, and write the result as a Hugging Face folder"},
      command::kTrain, [](const Invocation& invocation, World& world, Console& console) {
        const TrainingOutcome outcome = train(world, invocation.settings(), console);
        if (world.rank() == 0)
          send_event("written", Json::array({outcome.output.string(), outcome.result.string()}));
        if (outcome.finished && outcome.result.empty()) return;
        if (outcome.finished)
          return console.aside(formatted("the {} is in {}", outcome.result.filename().string(),
                                         outcome.result.string()));
        throw Interrupted("stopped on request after saving {}. Add --resume auto to go on",
                          outcome.result.string());
      });
}

}  // namespace zerotrain::cli
