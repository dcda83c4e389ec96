// Building the text of messages. fmt is the copy that LibTorch ships.
#pragma once

#include <fmt/base.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace zerotrain {

std::string vformatted(fmt::string_view pattern, fmt::format_args arguments);

// fmt::format, with its body compiled once instead of in every file.
template <class... Args>
std::string formatted(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  return vformatted(pattern, fmt::make_format_args(arguments...));
}

template <class Items>
std::string join(const Items& items, std::string_view separator = ", ") {
  std::string joined;
  bool first = true;
  for (const auto& item : items) {
    joined += formatted("{}{}", first ? "" : separator, item);
    first = false;
  }
  return joined;
}

// A count with its noun, such as "1 rank" or "2 ranks".
std::string counted(int64_t count, std::string_view noun);

// A size for people to read, such as "1.5 GiB".
std::string human_bytes(int64_t bytes);

// The candidate that `word` is most likely a misspelling of, if any is close.
std::optional<std::string> nearest_word(std::string_view word,
                                        const std::vector<std::string>& candidates);

}  // namespace zerotrain
