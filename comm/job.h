// The ranks of one job: how they meet, and how all stop when one fails.
#pragma once

#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "comm/store.h"
#include "comm/transport.h"
#include "core/cancellation.h"

namespace zerotrain {

// Who this process is in the job.
struct Membership {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  Address store;
  bool launcher_serves_store = false;  // otherwise rank 0 does
  std::string attempt = "0";           // tells a restarted job from the one before

  // From the variables that torchrun and our own launcher set; nothing if RANK is not set.
  static std::optional<Membership> from_environment();
};

// Why a job ended early.
struct Failure {
  int exit_status = 1;
  std::string message;
  int rank = -1;  // that reported it; -1 for the launcher

  static Failure from(const std::exception& error, int rank = -1);

  // Stores `failure` as the job's cause of death unless there is one, and returns the one that
  // stands.
  static Failure post(const Store& store, const Failure& failure);
  static std::optional<Failure> posted(const Store& store);
};

// A rank's connection to the others. A watchdog thread cancels this rank's waits when any rank
// posts a failure or the store disappears.
class Job {
 public:
  explicit Job(Membership membership = {});
  ~Job();

  const Membership& membership() const { return membership_; }
  int rank() const { return membership_.rank; }
  int size() const { return membership_.size; }
  const std::shared_ptr<Cancellation>& cancellation() const { return cancellation_; }

  // Collective: everyone's value, in rank order. It goes through the store, so it is for small
  // values and rare occasions, but it needs no device and has no time limit.
  std::vector<std::string> exchange(const std::string& value);
  void barrier() { exchange(""); }
  // The same for another thread, which counts its own rounds from 0 under its own `channel`.
  std::vector<std::string> exchange(std::string_view channel, int64_t round,
                                    const std::string& value) const;

  // Collective: the ranks, this one included, that can open each other's files through /proc.
  std::vector<int> neighbours();

  // Collective: a store prefix that no other call has been given.
  std::string unique_prefix() { return formatted("scope{}", prefixes_++); }
  // Only a job of several ranks has one.
  const Store& store() const;

  // Lets the watchdog check and abort a transport for as long as it lives.
  void watch(const std::shared_ptr<Transport>& transport);

  // Ends this rank's waits, now and later.
  void cancel();

  // Tells all ranks that this one cannot go on. Returns the job's first failure, which is the one
  // to show: the errors that follow it are mostly its echoes. Safe from any thread.
  Failure fail(const std::exception& error);

 private:
  void watchdog(const std::stop_token& stop);
  std::vector<std::shared_ptr<Transport>> live_transports();
  void wait_for_ranks_to_leave() const;

  Membership membership_;
  std::shared_ptr<Cancellation> cancellation_ = std::make_shared<Cancellation>();
  std::optional<Store> store_;
  int64_t exchanges_ = 0;
  int64_t prefixes_ = 0;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Transport>> transports_;  // guarded by mutex_
  std::optional<Failure> first_failure_;              // guarded by mutex_
  std::jthread watchdog_;
};

}  // namespace zerotrain
