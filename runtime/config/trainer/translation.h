// From the Trainer's arguments to zerotrain's settings.
#pragma once

#include "runtime/config/trainer/arguments.h"

namespace zerotrain {

struct Translation {
  // A default of the Trainer's, or of TRL's, that differs from zerotrain's.
  struct Default {
    std::string key;
    Json value;
    std::string as_argument;  // for the note; empty for one that follows from another
  };

  std::vector<Default> defaults;
  std::optional<int64_t> answers_on_a_rank;
};

// Imposes the arguments on `config`, which holds the DeepSpeed config.
Translation translate(TrainerArguments& arguments, Document& config, Log& log);

// Sets the defaults that nothing has decided, logs them, and returns their keys.
std::set<std::string> apply_defaults(const Translation& translation, Document& config, Log& log);

}  // namespace zerotrain
