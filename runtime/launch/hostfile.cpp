#include "runtime/launch/hostfile.h"

#include <sstream>

#include "runtime/launch/host_filter.h"
#include "runtime/launch/line_file.h"

namespace zerotrain {
namespace {

// ssh would take a leading dash for an option, and may hand the name to a ProxyCommand's shell.
bool is_destination(std::string_view word) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("._-@:").find(letter) != std::string::npos;
  };
  return !word.starts_with('-') && !word.ends_with('@') && std::ranges::all_of(word, is_allowed);
}

// `place` is the file and the line's number.
Host parse_host(const std::string& line, const std::string& place, Log& log) {
  constexpr std::string_view kSlots = "slots=";
  std::istringstream words(line);
  std::string destination;
  std::string slots;
  std::string rest;
  std::getline(words >> destination >> slots >> std::ws, rest);
  const int count = lowercase(slots).starts_with(kSlots)
                        ? parse_count(slots.substr(kSlots.size())).value_or(0)
                        : 0;
  // A second host on the line would be lost among the words that have no effect.
  const bool has_second_host = (" " + lowercase(rest)).find(" slots=") != std::string::npos;
  if (!is_destination(destination) || count < 1 || count > kMostRanks || has_second_host) {
    throw InputError(
        "{} is {}. Give each host a line with its name and its number of ranks from 1 to {}, as in "
        "\"host1 slots=8\"",
        place, excerpt(as_valid_utf8(line)), kMostRanks);
  }
  if (!rest.empty()) log.warning(formatted("{}: {} has no effect", place, rest));
  return {destination, count};
}

std::vector<Host> read_hostfile(const Path& file, Log& log) {
  std::vector<Host> hosts;
  for (const auto& [place, text] : read_lines(file)) {
    const Host host = parse_host(text.substr(0, text.find('#')), place, log);
    if (std::ranges::count(hosts, host.name(), &Host::name) > 0)
      throw InputError("{} names {} again. Give each host one line", place, host.name());
    hosts.push_back(host);
  }
  if (hosts.empty())
    throw InputError("{} names no host. Give each host a line, as in \"host1 slots=8\"",
                     file.string());
  return hosts;
}

std::vector<Host> filtered(const std::vector<Host>& hosts, const HostFilter& filter) {
  std::vector<std::string> names(hosts.size());
  std::ranges::transform(hosts, names.begin(), &Host::name);
  for (const std::string& name : filter.hosts()) {
    if (std::ranges::count(names, name) == 0)
      filter.reject(formatted("the hostfile has no host {}. Name {}, with @ between hosts", name,
                              alternatives(names)));
  }
  std::vector<Host> left;
  for (Host host : hosts) {
    const std::optional<std::vector<int>> gpus = filter.gpus_of(host.name());
    if (filter.excludes() ? gpus && gpus->empty() : !gpus) continue;
    if (gpus && !gpus->empty()) {
      if (const int last = std::ranges::max(*gpus); filter.excludes() && last >= host.ranks)
        filter.reject(
            formatted("{} has no slot {}. Its last is {}", host.name(), last, host.ranks - 1));
      host.listed_gpus = *gpus;
      host.ranks = filter.excludes() ? host.ranks - std::ssize(*gpus) : std::ssize(*gpus);
    }
    if (host.ranks > 0) left.push_back(host);
  }
  if (left.empty()) filter.reject("that leaves nothing to run on. Leave out less");
  return left;
}

}  // namespace

std::vector<Host> choose_hosts(const RunConfig& config, Log& log) {
  config.node_rank.refuse("--hostfile starts and numbers all the hosts. Give only one of them");
  if ((*config.hostfile).empty()) config.hostfile.reject("it must name a file");
  std::vector<Host> hosts = read_hostfile(*config.hostfile, log);
  if (const HostFilter filter(config); filter.given()) hosts = filtered(hosts, filter);
  if (config.nnodes.value_or(1) > std::ssize(hosts))
    config.nnodes.reject(formatted("--hostfile gives only {}", counted(std::ssize(hosts), "host")));
  hosts.resize(config.nnodes.value_or(std::ssize(hosts)));
  // An earlier run's config.json has that run's number of ranks.
  if (config.nproc.given() && !config.nproc.is_imposed() && config.hostfile.is_imposed()) {
    log.note(formatted("the slots of --hostfile replace the config's nproc, {}", *config.nproc));
    return hosts;
  }
  for (Host& host : hosts) host.ranks = static_cast<int>(config.nproc.value_or(host.ranks));
  return hosts;
}

RunConfig with_sizes_of_hosts(RunConfig config, Log& log) {
  if (!config.hostfile.given()) return config;
  const std::vector<Host> hosts = choose_hosts(config, log);
  if (std::ranges::count(hosts, hosts.front().ranks, &Host::ranks) != std::ssize(hosts))
    config.hostfile.reject("a plan needs the same number of ranks on all hosts. Add --nproc");
  config.nnodes.set(std::ssize(hosts));
  config.nproc.set(hosts.front().ranks);
  return config;
}

}  // namespace zerotrain
