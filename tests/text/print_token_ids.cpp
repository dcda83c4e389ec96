// For tests/e2e/data/test_tokenizer.py: reads a JSON string from each line, and prints its token
// ids.
#include <iostream>

#include "text/tokenizer/tokenizer.h"

int main(int argc, char** argv) try {
  using zerotrain::Json;
  const auto tokenizer =
      zerotrain::Tokenizer::from_files(zerotrain::CompanionFiles(argc > 1 ? argv[1] : "."));
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << Json(tokenizer.encode(Json::parse(line).get<std::string>())) << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
