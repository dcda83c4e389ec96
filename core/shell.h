#pragma once

#include <string>
#include <string_view>

namespace zerotrain {

// `text` as one word for a POSIX shell, in quotes unless it needs none.
std::string shell_word(std::string_view text);

}  // namespace zerotrain
