// What zerotrain does with each argument of transformers' Trainer, and of TRL's scripts.
#pragma once

#include <map>
#include <string>

namespace zerotrain {

struct TrainerArgument {
  enum class Use : uint8_t {
    kAsIs,        // its value goes to the config key in `detail`
    kTranslated,  // trainer/translation.cpp reads it; `detail` names the settings, for the manual
    kNoEffect,
    kOnlyDefault,  // it is refused unless it has the value in `detail`
  };

  Use use;
  std::string detail;
};

// By name, with underscores.
const std::map<std::string, TrainerArgument>& trainer_table();

}  // namespace zerotrain
