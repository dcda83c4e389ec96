// What zerotrain does with each key that a DeepSpeed config may hold.
#pragma once

#include "runtime/config/config.h"

namespace zerotrain {

// The name that DeepSpeed now gives this key.
std::string current_key_name(const std::string& key);
void rename_old_keys(Config& config);

// Warns of unknown keys, refuses settings that we do not implement, and lists the tuning hints that
// our design has no use for.
void check_keys(const Config& config, Log& log);

// The document with no "auto" left. Call it once everything has been read: an "auto" that remains
// is under a key that has no effect.
Json resolved_document(const Config& config);

}  // namespace zerotrain
