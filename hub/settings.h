// The environment variables of huggingface_hub, read as it reads them.
#pragma once

#include <optional>

#include "core/file.h"

namespace zerotrain {

std::string hub_endpoint();
Path hub_cache();

bool hub_is_offline();
// Reads HF_DATASETS_OFFLINE, which is a variable of the `datasets` library alone.
bool datasets_are_offline();

bool hub_token_is_withheld();
// Returns nothing if there is no token, or if it is withheld.
std::optional<std::string> hub_token();

}  // namespace zerotrain
