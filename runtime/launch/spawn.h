// Starts processes that cannot outlive their launcher.
#pragma once

#include <sys/types.h>

#include <map>
#include <span>
#include <vector>

#include "core/file.h"

namespace zerotrain {

using Variables = std::map<std::string, std::string>;

// This process's environment.
Variables all_variables();

// The exit status of a process whose program could not be run, as in a shell.
constexpr int kCannotRun = 127;

// Starts a process that is killed when the calling thread ends. The program may be on the PATH, and
// `variables` extend and override this process's environment. If `streams` gives a standard input,
// output and error, the process also gets its own session, out of reach of the terminal and Ctrl-C.
pid_t spawn(const Path& program, std::vector<std::string> arguments, Variables variables,
            std::span<const Descriptor> streams = {});

}  // namespace zerotrain
