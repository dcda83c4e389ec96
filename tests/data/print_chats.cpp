// For tests/e2e/test_chat.py: reads a record from each line, and prints what the model's chat
// template makes of it.
#include <iostream>

#include "data/chat_template.h"

int main(int argc, char** argv) try {
  using zerotrain::Json;
  const zerotrain::Path folder = argc > 1 ? argv[1] : ".";
  const auto tokenizer = zerotrain::Tokenizer::from_folder(folder);
  for (std::string line; std::getline(std::cin, line);) {
    const Json record = Json::parse(line);
    try {
      const zerotrain::ChatTemplate format(
          folder,
          record.contains("template") ? std::optional(record["template"].get<std::string>())
                                      : std::nullopt,
          std::time(nullptr));
      const auto chat =
          zerotrain::conversation_in(zerotrain::jinja::Value::from_json(line)).value();
      const zerotrain::EncodedChat encoded = format.encode(chat, tokenizer);
      std::cout << Json{{"text", format.render(chat)},
                        {"input_ids", encoded.tokens},
                        {"labels", encoded.labels}}
                << '\n';
    } catch (const zerotrain::InputError& error) {
      std::cout << Json{{"error", error.what()}} << '\n';
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
