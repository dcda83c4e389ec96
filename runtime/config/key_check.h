// What zerotrain does with each key that a DeepSpeed config may hold.
#pragma once

#include "runtime/config/document.h"

namespace zerotrain {

enum class Support : uint8_t {
  kHonoured,
  kNoEffect,  // tunes something that our design does another way, or not at all
  kWithout,   // trades precision for traffic; the run goes on without it, and says so
  kRefused,   // would change results; refused when it is switched on
};

const std::map<std::string, Support>& known_keys();

// The name that DeepSpeed now gives this key.
std::string current_key_name(const std::string& key);
void rename_old_keys(Document& config);

// Refuses settings that we do not implement, and unknown keys that were likely meant to change the
// run. Warns of other unknown keys, and lists the tuning hints that our design has no use for.
// Returns the error for a parameter that the optimizer or the scheduler lacks, if there is one,
// since that matters only to training.
std::string check_keys(const Document& config, Log& log);

}  // namespace zerotrain
