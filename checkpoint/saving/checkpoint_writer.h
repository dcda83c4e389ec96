#pragma once

#include <future>

#include "checkpoint/saving/manifest.h"
#include "zero/transfer.h"
#include "zerotrain/observer.h"

namespace zerotrain {

using StateShards = std::map<StateKind, std::vector<LocalShard>>;

enum class SaveKind : uint8_t {
  kLasting,
  kAutomatic,  // the next save or the export replaces it
  kSuspect,    // its weights may be broken, so it replaces no other
};

struct SaveOptions {
  Path folder;
  std::optional<int64_t> keep_last;  // beside the best, by the newest manifest
  ModelFiles own_files;              // that rank 0 puts beside each manifest
  // The host memory that this rank may take for a snapshot; by default, its share of half of what
  // is available.
  std::optional<int64_t> snapshot_limit;
  // Called from any thread when a save finds the disk full, before it tries again.
  std::function<void()> make_room = [] {};
  std::function<void()> when_written = [] {};  // also on the writing thread
  // Ends a wait for room on the disk. It is called from the caller's thread.
  std::function<bool()> is_asked_to_stop = [] { return false; };
  Json settings;  // for each manifest
};

// Saves checkpoints behind training. Every rank copies its state to host memory and writes its own
// files from there, on a thread; rank 0 then adds the manifest and publishes the folder.
class CheckpointWriter {
 public:
  // Passes all the holdings to a sink, in order.
  using Drain = std::function<void(const std::vector<LocalShard>&, const SliceSink&)>;

  CheckpointWriter(Job& job, MemoryTracker& memory_tracker, SaveOptions options, Log& log);
  ~CheckpointWriter();

  // Collective. Waits for the save before, but not for this one, unless there is no room for a
  // snapshot. `state` must hold each element once over all ranks, and be alike in every call.
  void save(Manifest manifest, const ModelDescription& model, StateShards state);

  // A save that fails stops the whole job at once. This throws its error, without waiting.
  void check();
  // Returns once the last save is published.
  void finish();
  // After `finish`: whether a stop ended the last save while it waited for room.
  bool gave_up() const { return gave_up_; }

  // Of the saves from now on.
  void set_kind(SaveKind kind) { kind_ = kind; }

 private:
  // On the caller's thread, for the writing one.
  void relay();
  void remove_older(const Manifest& manifest) const;
  bool reserve_snapshot(const StateShards& state);
  StateShards take_snapshot(StateShards state);
  void write(Manifest manifest, const ModelDescription& model, const StateShards& state,
             const Drain& drain, const std::function<void()>& while_waiting);
  std::vector<std::string> exchange(const std::string& value) {
    return job_.exchange(channel_, rounds_++, value);
  }

  int exceptions_in_flight_ = std::uncaught_exceptions();
  Job& job_;
  MemoryTracker& memory_tracker_;
  SaveOptions options_;
  Log& log_;
  std::string channel_;
  int64_t rounds_ = 0;
  std::optional<Buffer> snapshot_;  // undefined once it is known that there is no room
  std::mutex notice_mutex_;
  std::string notice_;  // from the writing thread, which must not call the log
  std::atomic<bool> asked_to_stop_ = false;
  bool gave_up_ = false;
  SaveKind kind_ = SaveKind::kLasting;
  std::future<void> pending_;
};

}  // namespace zerotrain
