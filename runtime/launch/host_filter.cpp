#include "runtime/launch/host_filter.h"

#include "comm/job/network.h"

namespace zerotrain {

bool is_this_host(const std::string& name) { return name == "localhost" || name == host_name(); }

HostFilter::HostFilter(const RunConfig& config)
    : excludes_(config.exclude.given()), setting_(excludes_ ? config.exclude : config.include) {
  if (excludes_) config.include.refuse("it cannot be combined with --exclude. Give one of them");
  for (const std::string& text : *setting_) {
    for (const std::string& entry : split(text, '@')) add(entry);
  }
  if (entries_.contains("") && entries_.size() > 1)
    reject("put a host before each list of GPUs, as in host1:0,2@host2:1");
}

void HostFilter::add(const std::string& entry) {
  const size_t colon = entry.rfind(':');
  const bool has_colon = colon != std::string::npos;
  const bool is_bare_list = !has_colon && (entry.empty() || parse_count(split(entry, ',').front()));
  std::vector<int>& gpus = entries_[is_bare_list ? "" : entry.substr(0, colon)];
  if (!has_colon && !is_bare_list) return;
  for (const std::string& word : split(entry.substr(has_colon ? colon + 1 : 0), ',')) {
    const std::optional<int> index = parse_count(word);
    if (!index || std::ranges::count(gpus, *index) > 0)
      reject("list each GPU once, as in 0,2 or with --hostfile as in host1@host2:0,2");
    gpus.push_back(*index);
  }
}

std::vector<std::string> HostFilter::hosts() const {
  std::vector<std::string> names;
  for (const auto& [host, gpus] : entries_) {
    if (!host.empty()) names.push_back(host);
  }
  return names;
}

std::optional<std::vector<int>> HostFilter::gpus_of(const std::string& host) const {
  const auto found = entries_.find(entries_.contains("") ? "" : host);
  return found == entries_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace zerotrain
