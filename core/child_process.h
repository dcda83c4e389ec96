#pragma once

#include <sys/types.h>

#include <optional>
#include <vector>

#include "core/file.h"

namespace zerotrain {

// The path of pip's Python interpreter, which its command and the Python module set.
constexpr const char* kPythonVariable = "ZEROTRAIN_PYTHON";

// Opens a pair of connected sockets. Puts one end in `own`, and returns the other.
Descriptor connect_pair(Descriptor& own);

// A helper program. It has its own session, so it survives the Ctrl-C that makes a run save.
struct ChildProcess {
  // `words` start with a program, which may be on the PATH. Throws Error.
  ChildProcess(const std::vector<std::string>& words, bool captures_output);

  pid_t id = 0;
  Descriptor input;   // a socket, whose other end is its standard input
  Descriptor output;  // if captured, what it writes to standard output and standard error
};

}  // namespace zerotrain
