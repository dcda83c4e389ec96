#include "command.h"

namespace zerotrain::cli {

Command generate_command() {
  return ranked_command(
      {"generate",
       "Continue a prompt",
       {{"--json", "", "Print the text and its token ids as JSON"}}},
      command::kGenerate, [](const Invocation& invocation, World& world, Console& console) {
        if (!invocation.has("json")) console.stream_text();
        const std::string result = generate(world, invocation.settings(), console);
        console.result(invocation.has("json") ? result : "");
      });
}

}  // namespace zerotrain::cli
