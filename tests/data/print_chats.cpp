// For the tests of chats: reads a record from each line, and prints the samples that it gives. A
// record's "template" replaces the model's. A record with "only_text" prints its rendering instead.
#include <ctime>
#include <iostream>

#include "data/encoding/chat_encoder.h"
#include "text/chat/message_format.h"

namespace zerotrain {
namespace {

Json outcome(const std::string& line, const Path& folder, const Tokenizer& tokenizer) {
  const Json record = Json::parse(line);
  ChatTemplateOptions options{.model_files = CompanionFiles(folder), .clock = std::time(nullptr)};
  if (record.contains("template")) options.source = record["template"];
  if (options.source == "chatml") options.source = read_chat_template("chatml");
  const ChatTemplate chat_template(options);
  const Conversation chat = conversation_in(jinja::Value::from_json(line)).value();
  if (record.contains("only_text")) {
    const auto [messages, variables] = format_chat(chat, {}, chat_template);
    return {
        {"text", chat_template.render(messages, variables, /*add_generation_prompt=*/false).text}};
  }
  Json samples = Json::array();
  for (const auto& [tokens, labels] :
       encode_chat(chat, chat_template, tokenizer, tokenizer.eos_id()).sequences)
    samples.push_back({{"input_ids", tokens}, {"labels", labels}});
  return {{"samples", samples}};
}

}  // namespace
}  // namespace zerotrain

int main(int argc, char** argv) try {
  const zerotrain::Path folder = argc > 1 ? argv[1] : ".";
  const auto tokenizer = zerotrain::Tokenizer::from_files(zerotrain::CompanionFiles(folder));
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << zerotrain::outcome(line, folder, tokenizer) << '\n';
    } catch (const zerotrain::InputError& error) {
      std::cout << zerotrain::Json{{"error", error.what()}} << '\n';
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
