// Building the text of messages.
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

// "a, b or c".
std::string alternatives(std::vector<std::string> items);

// "1 rank", "2 ranks".
std::string counted(int64_t count, std::string_view noun);

// "1.5 GiB".
std::string human_bytes(int64_t bytes);

// The reverse: "12GiB", "5 GB", "500M" or a plain number. Throws InputError that names `origin`.
int64_t parse_bytes(std::string_view text, std::string_view origin);

std::string lowercase(std::string_view text);

// The candidate that `word` is most likely a misspelling of, if any is close.
std::optional<std::string> nearest_word(std::string_view word,
                                        const std::vector<std::string>& candidates);

// An environment variable that is set and not empty.
std::optional<std::string> environment(const char* name);

}  // namespace zerotrain
