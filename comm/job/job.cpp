#include "comm/job/job.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <condition_variable>
#include <csignal>

#include "comm/job/admission.h"

namespace zerotrain {
namespace {

using namespace std::chrono_literals;

constexpr auto kWatchdogPeriod = 100ms;
constexpr int kPeriodsABeat = 5;
constexpr auto kTimeToUnwind = 2500ms;
// How many seconds a rank that only saw a symptom waits for the rank that knows the cause.
constexpr double kTimeToLearnCause = 3;
constexpr double kTimeForRanksToLeave = 2;  // after a failure
constexpr double kTimeForRanksToFinish = 60;

// Returns false if the thread is asked to stop meanwhile.
bool sleep_unless_stopped(const std::stop_token& stop, std::chrono::milliseconds time) {
  std::mutex never_contended;
  std::unique_lock lock(never_contended);
  return !std::condition_variable_any().wait_for(lock, stop, time,
                                                 [&] { return stop.stop_requested(); });
}

}  // namespace

Job::Job(Membership membership, std::optional<Store> store, Abandoned abandoned)
    : membership_(std::move(membership)), abandoned_(std::move(abandoned)) {
  if (size() == 1 && !membership_.own_launcher) return;
  serves_ = !store && rank() == 0 && !membership_.launcher_serves_store;
  const bool meets_at_address = !store;
  if (meets_at_address)
    store = serves_ ? Store::serve(membership_.master, membership_.limits)
                    : Store::connect(membership_.master, membership_.limits);
  // Our own launcher registers once for all of its ranks.
  if (meets_at_address && !membership_.own_launcher) {
    if (membership_.launcher_serves_store) lasting_store_ = store->scoped(membership_.attempt);
    const MemberInfo member{"rank", rank(), size(), membership_.job_name};
    store =
        store->scoped(register_member(lasting_store_.value_or(*store), member, membership_.limits));
  }
  shared_store_ = store->scoped(membership_.attempt);
  try {
    join();
  } catch (const std::exception& error) {
    const Failure failure = settle(Failure::from(error));
    const bool reports = claim_report();
    if (serves_) std::this_thread::sleep_for(3 * kWatchdogPeriod);  // other ranks must read it
    if (!reports) throw PeerError("{}", failure.message);
    if (failure.exit_status == 2) throw InputError("{}", failure.message);
    throw Error("{}", failure.message);
  }
  watchdog_ = std::jthread([this](const std::stop_token& stop) { watchdog(stop); });
  // If the launcher dies, the other hosts should hear why its ranks end, so from here on the
  // watchdog ends them. The parent-death signal then only wakes a rank that is stopped.
  if (membership_.own_launcher && !is_on_one_host() && abandoned_)
    ::prctl(PR_SET_PDEATHSIG, SIGCONT);
}

void Job::join() {
  // A process may be in several jobs, one after another, through one store.
  store_ =
      shared_store_->scoped(std::to_string(shared_store_->add(formatted("joins/{}", rank()), 1)));
  beat();
  peers_ = meet(*store_, membership_, [&] {
    if (const std::optional<Failure> failure = Failure::posted(*shared_store_))
      throw PeerError("{}", failure->message);
  });
  neighbours_.clear();
  for (int other = 0; other < size(); ++other) {
    if (peers_[other].machine == peers_[rank()].machine) neighbours_.push_back(other);
  }
  if (!membership_.local_size) membership_.local_size = std::ssize(neighbours_);
  if (!membership_.local_rank)
    membership_.local_rank = std::ranges::find(neighbours_, rank()) - neighbours_.begin();
}

Job::~Job() {
  if (!store_) return;
  if (std::uncaught_exceptions() > exceptions_in_flight_) fail(Error("an exception ended it"));
  watchdog_ = {};
  try {
    leave();
  } catch (const PeerError&) {  // the server has left already
    outlast_neighbours();
  }
}

// Once the store is gone, a host's first living rank reports the failure. If that rank exited at
// once, the next one would report it too.
void Job::outlast_neighbours() {
  if (const std::scoped_lock lock(mutex_); !first_failure_ || !first_alive_here_) return;
  const auto is_gone = [&](int other) { return other == rank() || peers_[other].is_dead(); };
  poll_until([&] { return std::ranges::all_of(neighbours_, is_gone); }, kTimeForRanksToLeave);
}

// The store dies with rank 0, and the others may still have to read from it.
void Job::leave() {
  beat(/*leaving=*/true);
  store().add("left", 1);
  if (lasting_store_) unregister_member(*lasting_store_, rank());
  if (!serves_) return;
  const auto all_gone = [&] { return store().add("left", 0) == size(); };
  poll_until(all_gone, cancellation_->cancelled() ? kTimeForRanksToLeave : kTimeForRanksToFinish);
}

const Store& Job::store() const {
  if (!store_) throw Error("a job of one rank has no store");
  return *store_;
}

std::vector<std::string> Job::exchange(const std::string& value) {
  return exchange("main", exchanges_++, value);
}

std::vector<std::string> Job::exchange(std::string_view channel, int64_t round,
                                       const std::string& value) const {
  if (size() == 1) return {value};
  const auto key = [&](int64_t of_round, int from) {
    return formatted("{}/{}/{}", channel, of_round, from);
  };
  store().set(key(round, rank()), value);

  std::vector<std::string> values;
  for (int from = 0; from < size(); ++from) {
    poll_until([&] {
      std::optional<std::string> found = store().find(key(round, from));
      if (found) values.push_back(std::move(*found));
      if (!found) cancellation_->poll();
      return found.has_value();
    });
  }
  // Every rank has entered this round, and so has finished reading the previous one.
  if (round > 0) store().erase(key(round - 1, rank()));
  cancellation_->advance();
  return values;
}

void Job::enter(std::string phase) {
  advance();
  {
    const std::scoped_lock lock(beat_mutex_);
    phase_ = std::move(phase);
  }
  beat();
}

void Job::set_background(std::string activity) {
  {
    const std::scoped_lock lock(beat_mutex_);
    background_ = std::move(activity);
  }
  beat();
}

void Job::advance() const {
  cancellation_->advance();
  cancellation_->check();
}

void Job::beat(bool leaving) {
  if (!shared_store_) return;
  const std::scoped_lock lock(beat_mutex_);
  const bool both = !background_.empty() && background_ != phase_;
  Beat{leaving ? 0 : ++beats_, cancellation_->progress(), cancellation_->polls(),
       both ? formatted("{}, {}", phase_, background_) : phase_}
      .publish(*shared_store_, rank());
}

void Job::watch(const std::shared_ptr<Transport>& transport) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(transports_, [](const auto& watched) { return watched.expired(); });
  transports_.push_back(transport);
}

std::vector<std::shared_ptr<Transport>> Job::live_transports() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Transport>> live;
  for (const auto& watched : transports_) {
    if (auto transport = watched.lock()) live.push_back(std::move(transport));
  }
  return live;
}

void Job::cancel(const std::string& reason) {
  const std::scoped_lock lock(cancel_mutex_);
  // Hold the transports before cancelling. Otherwise a thread that unwinds could destroy one, and
  // so abort it apart from the others.
  const std::vector<std::shared_ptr<Transport>> transports = live_transports();
  cancellation_->cancel(reason);
  abort_nccl(transports);
}

bool Job::launcher_is_gone() const {
  return membership_.own_launcher && ::getppid() != *membership_.own_launcher;
}

std::optional<Failure> Job::look_for_failure(Heartbeats& heartbeats, bool beats) {
  std::optional<Failure> found;
  try {
    found = Failure::posted(*shared_store_);
    if (!found && beats) {
      beat();
      found =
          heartbeats.judge(Beat::of_all(*shared_store_, size()),
                           std::chrono::duration<double>(kPeriodsABeat * kWatchdogPeriod).count());
    }
  } catch (const PeerError& lost) {
    std::this_thread::sleep_for(kWatchdogPeriod);  // a process closes its sockets before it is dead
    found = heartbeats.find_dead().value_or(Failure{.message = lost.what(), .lasting = true});
  }
  if (!launcher_is_gone()) return found;
  return Failure{.message = formatted("the launcher on {} was killed, and its ranks end with it",
                                      host_of(rank())),
                 .lasting = true};
}

void Job::watchdog(const std::stop_token& stop) {
  Heartbeats heartbeats(peers_, rank(), membership_.limits);
  std::optional<Failure> failure;
  for (int period = 0; !failure; ++period) {
    try {
      for (const auto& transport : live_transports()) transport->check_health();
      failure = look_for_failure(heartbeats, period % kPeriodsABeat == 0);
    } catch (const std::exception& error) {
      failure = fail(error);
    }
    if (!failure && !sleep_unless_stopped(stop, kWatchdogPeriod)) return;
  }
  const Failure first = settle(*failure);
  if (abandoned_ && sleep_unless_stopped(stop, kTimeToUnwind)) abandoned_(*this, first);
}

Failure Job::settle(Failure failure) {
  const bool first_alive = std::ranges::all_of(neighbours_, [&](int other) {
    return other >= rank() || std::ssize(peers_) < size() || peers_[other].is_dead() ||
           peers_[other].is_stopped();
  });
  try {
    if (shared_store_) failure = Failure::post(*shared_store_, failure);
  } catch (const PeerError&) {  // NOLINT(bugprone-empty-catch): then our own failure is all we know
  }
  {
    const std::scoped_lock lock(mutex_);
    if (!first_failure_)
      std::tie(first_failure_, first_alive_here_) = std::pair(failure, first_alive);
    failure = *first_failure_;
  }
  cancel(failure.message);
  return failure;
}

Failure Job::fail(const std::exception& error) {
  Failure failure = Failure::from(error);
  if (size() == 1) return settle(failure);
  // The message names the rank, unless the failure concerns the whole job. Bad input and too little
  // memory do if rank 0's host has them; on another host they may be that host's alone.
  if (!failure.lasting || (failure.exit_status != 1 && neighbours_.front() != 0)) {
    failure.message = formatted("rank {}{}: {}", rank(),
                                is_on_one_host() ? "" : " on " + host_of(rank()), failure.message);
  }
  if (dynamic_cast<const PeerError*>(&error) != nullptr) {
    poll_until(
        [&] {
          const std::scoped_lock lock(mutex_);
          return first_failure_.has_value();
        },
        kTimeToLearnCause);
  }
  return settle(failure);
}

bool Job::claim_report() {
  if (membership_.own_launcher && !launcher_is_gone()) return false;
  try {
    const std::string own = std::to_string(rank());
    return !shared_store_ ||
           shared_store_->set_if_absent("reporter/" + Peer::self().machine, own) == own;
  } catch (const PeerError&) {
    const std::scoped_lock lock(mutex_);
    return first_alive_here_;
  }
}

}  // namespace zerotrain
