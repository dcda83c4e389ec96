// The Trainer's arguments on the command line. They are too many for --help, and take their values
// differently, as in `--packing true`, so they are set aside before CLI11 parses the rest.
#pragma once

#include "command.h"

namespace zerotrain::cli {

// If `words` are a run in the Trainer's arguments, this removes those and every unknown flag, and
// returns them. The library then refuses all the bad ones at once. `words` start with the command.
std::map<std::string, std::vector<std::string>> take_trainer_flags(std::vector<std::string>& words,
                                                                   const Command& command);

}  // namespace zerotrain::cli
