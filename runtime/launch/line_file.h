// Hand-written files with one entry on each line.
#pragma once

#include <vector>

#include "core/file.h"

namespace zerotrain {

struct Line {
  std::string place;  // for messages, as in "hostfile, line 3"
  std::string text;   // without the spaces around it
};

// The lines that are neither blank nor a comment, which starts with #. Throws InputError.
std::vector<Line> read_lines(const Path& file);

}  // namespace zerotrain
