// The shell script that starts the program on a host. It travels on ssh's standard input, so no
// variable appears on a command line, and the user's login shell never reads an argument.
#pragma once

#include "runtime/launch/spawn.h"
#include "zerotrain/observer.h"

namespace zerotrain {

class HostScript {
 public:
  // The script's exit status on a host that lacks the current folder, or the program.
  static constexpr int kNoFolder = 124;
  static constexpr int kNoProgram = 125;

  // Reads the variables to pass on from the environment and from .deepspeed_env. `arguments` are
  // from argv[0] on. Throws InputError for a bad line in that file.
  HostScript(const Path& program, const std::vector<std::string>& arguments, Log& log);

  // The script for a host, which also gets the variables in `own`.
  std::string text(const Variables& own) const;

 private:
  std::string exports_;
  std::string command_;
};

}  // namespace zerotrain
