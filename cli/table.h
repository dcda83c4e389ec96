#pragma once

#include <string>
#include <vector>

namespace zerotrain::cli {

// Formats rows of equally many cells. The first column is aligned left, and the others right.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

}  // namespace zerotrain::cli
