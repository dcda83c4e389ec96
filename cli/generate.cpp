#include "cli/command.h"
#include "cli/console.h"
#include "runtime/flags.h"

namespace zerotrain::cli {

Command generate_command() {
  return ranked_command(
      {"generate",
       "Continue a prompt",
       {{"--json", "", "Print the text and its token ids as JSON"}}},
      command::kGenerate,
      [](const Invocation& invocation, Config config, Job& job, Console& console) {
        if (!invocation.has("json")) console.stream_text();
        const Json result = generate(std::move(config), job, console);
        invocation.has("json") ? console.result_json(result) : console.result("");
      });
}

}  // namespace zerotrain::cli
