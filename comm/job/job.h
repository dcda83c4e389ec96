// The ranks of one job: how they meet, and how all stop when one fails.
#pragma once

#include <thread>

#include "comm/backends/transport.h"
#include "comm/job/heartbeats.h"
#include "core/cancellation.h"

namespace zerotrain {

// A rank's connection to the others. A watchdog thread sends its heartbeats, and cancels its waits
// when any rank posts a failure, dies or is stuck, or the store disappears.
class Job {
 public:
  // The watchdog calls this if the rank is still running some seconds after the job failed.
  using Abandoned = std::function<void(Job& job, const Failure& failure)>;

  // Returns once all ranks have met, through `store` or else at the master address. If they fail to
  // meet, one rank of each host throws the cause, and the others throw PeerError. A rank that finds
  // another job at that address throws InputError.
  explicit Job(Membership membership = {}, std::optional<Store> store = std::nullopt,
               Abandoned abandoned = nullptr);
  ~Job();

  const Membership& membership() const { return membership_; }
  int rank() const { return membership_.rank; }
  int size() const { return membership_.size; }
  int local_rank() const { return membership_.local_rank.value_or(0); }
  int local_size() const { return membership_.local_size.value_or(1); }
  const std::string& host_of(int rank) const { return peers_[rank].host; }
  // The ranks, this one included, that can open each other's files through /proc.
  const std::vector<int>& neighbours() const { return neighbours_; }
  bool is_on_one_host() const { return std::ssize(neighbours_) == size(); }
  const std::shared_ptr<Cancellation>& cancellation() const { return cancellation_; }

  // Collective: returns every rank's value, in rank order. It goes through the store, so it is for
  // small values and rare occasions, but it needs no device.
  std::vector<std::string> exchange(const std::string& value);
  void barrier() { exchange(""); }
  // An exchange for use on another thread, which counts its own rounds from 0 under its own
  // `channel`.
  std::vector<std::string> exchange(std::string_view channel, int64_t round,
                                    const std::string& value) const;

  // Collective: a store prefix that no other call has been given.
  std::string unique_prefix() { return formatted("scope{}", prefixes_++); }
  // The job's key-value store. Only a job of several ranks has one.
  const Store& store() const;
  // The store whose keys our launcher sees. Only ranks that our launcher started may call this.
  const Store& launcher_store() const { return shared_store_.value(); }

  // `enter` sets what messages say that this rank was doing, such as "in step 12". `set_background`
  // sets what it does beside that, if anything. All methods from here on are safe from any thread.
  void enter(std::string phase);
  void set_background(std::string activity);
  // Reports progress, which keeps the time limit from running out. Throws PeerError if the job has
  // failed.
  void advance() const;

  // Lets the watchdog check and abort a transport for as long as the transport lives.
  void watch(const std::shared_ptr<Transport>& transport);

  // Ends this rank's waits, now and later.
  void cancel(const std::string& reason = "lost contact with the other ranks");

  // Tells all ranks that this one cannot go on. Returns the job's first failure, which is the one
  // to show: later errors are mostly its consequences.
  Failure fail(const std::exception& error);
  // Whether this process should show the failure. True in one process of each host, unless our
  // launcher is there to show it.
  bool claim_report();

 private:
  void join();
  void watchdog(const std::stop_token& stop);
  std::optional<Failure> look_for_failure(Heartbeats& heartbeats, bool beats);
  Failure settle(Failure failure);
  void beat(bool leaving = false);
  bool launcher_is_gone() const;
  std::vector<std::shared_ptr<Transport>> live_transports();
  void leave();
  void outlast_neighbours();

  Membership membership_;
  Abandoned abandoned_;
  int exceptions_in_flight_ = std::uncaught_exceptions();
  std::shared_ptr<Cancellation> cancellation_ = std::make_shared<Cancellation>();
  std::optional<Store> shared_store_;  // shared with the launcher
  std::optional<Store> store_;         // private to this job's ranks
  // Holds this rank's registration, if another launcher serves the store.
  std::optional<Store> lasting_store_;
  bool serves_ = false;
  std::vector<Peer> peers_ = {Peer::self()};
  std::vector<int> neighbours_ = {0};
  int64_t exchanges_ = 0;
  int64_t prefixes_ = 0;

  // Guards `beats_`, `phase_` and `background_`, and keeps the heartbeats in order.
  std::mutex beat_mutex_;
  uint64_t beats_ = 0;
  std::string phase_ = "during start-up";
  std::string background_;

  std::mutex cancel_mutex_;  // keeps every caller of `cancel` waiting for the abort

  std::mutex mutex_;  // guards `transports_`, `first_failure_` and `first_alive_here_`
  std::vector<std::weak_ptr<Transport>> transports_;
  std::optional<Failure> first_failure_;
  bool first_alive_here_ = true;  // this was its host's first living rank when the job failed

  std::jthread watchdog_;
};

}  // namespace zerotrain
