#include "command.h"

namespace zerotrain::cli {

Command chat_command() {
  return ranked_command(
      {"chat", "Chat with a model: each line is a message, and Ctrl-D ends the chat"},
      command::kChat, [](const Invocation& invocation, World& world, Console& console) {
        console.stream_text();
        chat(world, invocation.settings(),
             {.next_message = [&] { return console.read_message(); },
              .answered = [&](const std::string& /*answer*/) { console.result(""); }},
             console);
      });
}

}  // namespace zerotrain::cli
