#pragma once

#include <string>
#include <vector>

namespace zerotrain::cli {

// Rows of equally many cells, with the first column aligned left and the others right.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

}  // namespace zerotrain::cli
