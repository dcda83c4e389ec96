// Finding a model by folder or by hub name.
#pragma once

#include "core/file.h"
#include "zerotrain/observer.h"

namespace zerotrain {

struct HubOptions {
  bool weights = true;
  bool cache_only = false;  // also true under HF_HUB_OFFLINE
  std::string revision;     // a branch, a tag or a commit; by default main
};

// The folder that holds the model's files; for a hub name, it is named after the commit.
Path locate_model(const std::string& folder_or_name, const HubOptions& options, Log& log);

}  // namespace zerotrain
