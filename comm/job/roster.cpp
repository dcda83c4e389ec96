#include "comm/job/roster.h"

#include <unistd.h>

#include <fstream>
#include <numeric>

#include "core/json.h"

namespace zerotrain {
namespace {

// The process state as the letter that ps shows, or 'X' if there is no such process.
char state_of(int process) {
  std::string line;
  std::getline(std::ifstream(formatted("/proc/{}/stat", process)), line);
  const size_t name_end = line.rfind(") ");
  return name_end == std::string::npos ? 'X' : line[name_end + 2];
}

}  // namespace

Peer Peer::self() {
  std::error_code ignored;
  return {host_name(),
          read_text_file("/proc/sys/kernel/random/boot_id") +
              std::filesystem::read_symlink("/proc/self/ns/pid", ignored).string() +
              std::filesystem::read_symlink("/proc/self/ns/net", ignored).string(),
          ::getpid()};
}

bool Peer::is_dead() const {
  return std::string_view("XZ").find(state_of(process)) != std::string_view::npos;
}

bool Peer::is_stopped() const { return std::tolower(state_of(process)) == 't'; }

std::vector<Peer> meet(const Store& store, const Membership& member,
                       const std::function<void()>& poll) {
  const Peer self = Peer::self();
  const Json own = {{"host", self.host},
                    {"machine", self.machine},
                    {"process", self.process},
                    {"ranks", member.size},
                    {"version", ZEROTRAIN_VERSION}};
  store.set(formatted("peer/{}", member.rank), own.dump());

  std::vector<Peer> peers(member.size);
  std::vector<int> missing(member.size);
  std::iota(missing.begin(), missing.end(), 0);
  const auto has_arrived = [&](int rank) {
    const std::optional<std::string> text = store.find(formatted("peer/{}", rank));
    if (!text) return false;
    const Json theirs = Json::parse(*text);
    peers[rank] = {theirs.at("host"), theirs.at("machine"), theirs.at("process")};
    for (const char* key : {"version", "ranks"}) {
      if (theirs.at(key) == own[key]) continue;
      throw InputError(
          "the ranks disagree on the {}: rank {} on {} has {}, and rank {} on {} has {}. Start the "
          "same zerotrain in the same way on all hosts",
          key == std::string_view("ranks") ? "number of ranks" : key, member.rank, self.host,
          own[key].dump(), rank, peers[rank].host, theirs[key].dump());
    }
    return true;
  };
  const auto all_there = [&] {
    poll();
    std::erase_if(missing, has_arrived);
    return missing.empty();
  };
  if (poll_until(all_there, member.limits.arrival)) return peers;
  throw Error(
      "{} {} of {} did not arrive within {} (--join-timeout). No step ran. Check that {} started, "
      "and with this master address and port",
      missing.size() == 1 ? "rank" : "ranks", listed_ranges(missing), member.size,
      human_seconds(member.limits.arrival), missing.size() == 1 ? "it" : "they");
}

}  // namespace zerotrain
