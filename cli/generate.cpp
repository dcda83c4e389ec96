#include "command.h"

namespace zerotrain::cli {
namespace {

// One answer to --prompt has been shown as it came.
std::string describe_answers(const Json& result) {
  if (result.contains("output")) {
    return formatted("wrote {} with {} to {}{}", counted(result["answers"], "answer"),
                     counted(result["tokens"], "token"), result["output"].get<std::string>(),
                     describe_cut_off(result));
  }
  std::vector<std::string> texts;
  for (const Json& answer : result.value("answers", Json::array()))
    texts.push_back(
        formatted("--- answer {}\n{}", texts.size() + 1, answer["text"].get<std::string>()));
  return join(texts, "\n");
}

}  // namespace

std::string describe_cut_off(const Json& result) {
  if (result["cut_off"] == 0) return "";
  return formatted("; {} reached the limit of new tokens", counted(result["cut_off"], "answer"));
}

Command generate_command() {
  return ranked_command(
      {"generate",
       "Continue a prompt, or answer all the prompts of a dataset",
       {{"--json", "", "Print the result as JSON"}}},
      command::kGenerate, [](const Invocation& invocation, World& world, Console& console) {
        if (!invocation.has("json")) console.stream_text();
        const std::string result = generate(world, invocation.settings(), console);
        console.result(invocation.has("json") ? result : describe_answers(Json::parse(result)));
      });
}

}  // namespace zerotrain::cli
