// --include and --exclude, in DeepSpeed's form "host1@host2:0,2".
#pragma once

#include "runtime/config/run_config.h"

namespace zerotrain {

// Whether a host's name means the machine that this process runs on.
bool is_this_host(const std::string& name);

class HostFilter {
 public:
  // Throws InputError for a malformed list, or if both flags are given.
  explicit HostFilter(const RunConfig& config);

  bool given() const { return !entries_.empty(); }
  bool excludes() const { return excludes_; }
  // The hosts that the list names. A bare list of GPUs, as in "0,2", names none and holds for all.
  std::vector<std::string> hosts() const;
  // The GPUs that are listed for a host. The list is empty if the host is named as a whole, and
  // there is none if the host is not named.
  std::optional<std::vector<int>> gpus_of(const std::string& host) const;
  [[noreturn]] void reject(std::string_view reason) const { setting_.reject(reason); }

 private:
  void add(const std::string& entry);

  bool excludes_;
  RunConfig::Verbatims setting_;
  std::map<std::string, std::vector<int>> entries_;  // by host, or by "" for all hosts
};

}  // namespace zerotrain
