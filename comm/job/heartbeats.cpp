#include "comm/job/heartbeats.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "core/text.h"

namespace zerotrain {
namespace {

std::string key_of(int rank) { return formatted("beat/{}", rank); }

Beat parse_beat(const std::string& text) {
  Beat beat;
  std::istringstream fields(text);
  std::getline(fields >> beat.count >> beat.progress >> beat.polls >> std::ws, beat.phase);
  return beat;
}

}  // namespace

void Beat::publish(const Store& store, int rank) const {
  store.set(key_of(rank), formatted("{} {} {} {}", count, progress, polls, phase));
}

std::optional<Beat> Beat::find(const Store& store, int rank) {
  const std::optional<std::string> text = store.find(key_of(rank));
  return text ? std::optional(parse_beat(*text)) : std::nullopt;
}

std::vector<Beat> Beat::of_all(const Store& store, int ranks) {
  std::vector<std::string> keys(ranks);
  for (int rank = 0; rank < ranks; ++rank) keys[rank] = key_of(rank);
  std::vector<Beat> beats(ranks);
  std::ranges::transform(store.get_all(keys), beats.begin(), parse_beat);
  return beats;
}

Heartbeats::Heartbeats(std::vector<Peer> peers, int rank, const TimeLimits& limits)
    : rank_(rank), limits_(limits) {
  for (Peer& peer : peers) ranks_.push_back({std::move(peer)});
}

std::optional<Failure> Heartbeats::judge(const std::vector<Beat>& beats, double seconds) {
  bool progress = false;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    Watched& watched = ranks_[rank];
    const Beat before = std::exchange(watched.beat, beats[rank]);
    watched.silence =
        watched.beat.count != before.count || watched.has_left() ? 0 : watched.silence + seconds;
    watched.since_waiting =
        watched.beat.polls != before.polls ? 0 : watched.since_waiting + seconds;
    progress |= watched.beat.progress != before.progress;
  }
  stall_ = progress || std::ranges::none_of(ranks_, &Watched::is_waiting) ? 0 : stall_ + seconds;
  // Waiting a second lets a dead rank's last heartbeat arrive, and lets its launcher, which knows
  // the signal, report first.
  if (std::optional<Failure> dead = find_dead(1)) return dead;
  if (std::optional<Failure> silent = find_silent_host()) return silent;
  return stall_ > limits_.progress ? std::optional(describe_stall()) : std::nullopt;
}

std::optional<Failure> Heartbeats::find_dead(double silent_for) const {
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    const Watched& other = ranks_[rank];
    if (!is_near(other) || other.has_left() || other.silence < silent_for || !other.is_dead())
      continue;
    return Failure{.message =
                       formatted("rank {} on {} died {}. Its launcher knows the signal; if that is "
                                 "9 and nobody killed it, the host ran out of memory",
                                 rank, other.host,
                                 other.beat.phase.empty() ? "during start-up" : other.beat.phase)};
  }
  return std::nullopt;
}

// A host is silent only if all its ranks are, since a living rank watches its neighbours'
// processes.
std::optional<Failure> Heartbeats::find_silent_host() const {
  std::map<std::string, std::vector<int>> machines;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (!is_near(ranks_[rank]) && !ranks_[rank].has_left())
      machines[ranks_[rank].machine].push_back(rank);
  }
  for (const auto& [machine, ranks] : machines) {
    if (!std::ranges::all_of(ranks,
                             [&](int rank) { return ranks_[rank].silence > limits_.silence; }))
      continue;
    const Watched& first = ranks_[ranks.front()];
    return Failure{
        .message = formatted(
            "lost contact with {} {} on {} {}: no heartbeat for {} (--heartbeat-timeout). The "
            "network is cut, or that host or its processes are down or stopped",
            ranks.size() == 1 ? "rank" : "ranks", listed_ranges(ranks), first.host,
            first.beat.phase, human_seconds(limits_.silence)),
        .lasting = true};
  }
  return std::nullopt;
}

Failure Heartbeats::describe_stall() const {
  const std::string waited = formatted("for {} (--timeout)", human_seconds(limits_.progress));
  // A silent rank is suspected before a busy one, since the silent rank may be what holds the busy
  // one up.
  const auto suspicion = [](const Watched& one) {
    return one.silence > 1 ? 2 : one.is_waiting() ? 0 : 1;
  };
  const auto suspect = std::ranges::max_element(ranks_, {}, suspicion);
  if (suspicion(*suspect) == 0) {
    return {.message = formatted("all ranks have waited for each other {}, {}. A GPU or the "
                                 "network hangs; NCCL_DEBUG=INFO tells more",
                                 waited, suspect->beat.phase)};
  }
  const char* state = "It is alive, so if it is only slow, raise the limit";
  if (suspect->has_left()) state = "It has left the job without them";
  if (suspicion(*suspect) == 2)
    state = is_near(*suspect) && suspect->is_stopped()
                ? "Its process is stopped, by a signal or a debugger"
                : "It sends no heartbeat, so it is stopped or swapped out";
  return {.message = formatted("rank {} on {} is stuck {}: the others have waited {}. {}",
                               suspect - ranks_.begin(), suspect->host, suspect->beat.phase, waited,
                               state)};
}

}  // namespace zerotrain
