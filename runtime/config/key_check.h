// What zerotrain does with each key that a DeepSpeed config may hold.
#pragma once

#include "runtime/config/document.h"

namespace zerotrain {

enum class Support : uint8_t {
  kHonoured,
  kNoEffect,  // tunes something that zerotrain does differently, or not at all
  kWithout,   // trades precision for less communication; the run ignores it, and says so
  kRefused,   // would change results; refused when it is switched on
};

const std::map<std::string, Support>& known_keys();

// The current DeepSpeed name of a key that may be given by a deprecated name.
std::string current_key_name(const std::string& key);
void rename_old_keys(Document& config);

// Refuses settings that zerotrain does not implement, and unknown keys that were probably meant to
// change the run. Warns of other unknown keys, and lists the keys that have no effect. An unknown
// optimizer or scheduler parameter matters only to training, so its error message is returned
// instead of thrown; the result is empty if there is none.
std::string check_keys(const Document& config, Log& log);

}  // namespace zerotrain
