// The environment variables of huggingface_hub, read as it reads them.
#pragma once

#include <optional>

#include "core/file.h"

namespace zerotrain {

std::string hub_endpoint();
Path hub_cache();

bool hub_is_offline();
// Only `datasets` reads this one.
bool datasets_are_offline();

bool hub_token_is_withheld();
// Nothing if there is none, or it is withheld.
std::optional<std::string> hub_token();

}  // namespace zerotrain
