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
  std::optional<int64_t> keep_last;  // how many checkpoints to keep, besides the best ones
  ModelFiles own_files;              // files that rank 0 puts beside each manifest
  // The host memory that this rank may take for a snapshot; by default, its share of half of what
  // is available.
  std::optional<int64_t> snapshot_limit;
  // Called from any thread when a save finds the disk full, before it tries again.
  std::function<void()> free_disk_space = [] {};
  std::function<void()> when_written = [] {};  // called on the thread that wrote the save
  // Returning true ends a wait for disk space. It is called on the thread that uses the writer.
  std::function<bool()> is_asked_to_stop = [] { return false; };
  Json settings;  // stored in each manifest
};

// Saves checkpoints in the background. Every rank copies its state to host memory and writes its
// own files from there, on a thread; rank 0 then adds the manifest and publishes the folder.
class CheckpointWriter {
 public:
  // Passes all the local shards to a sink, in order.
  using Drain = std::function<void(const std::vector<LocalShard>&, const SliceSink&)>;

  CheckpointWriter(Job& job, MemoryTracker& memory_tracker, SaveOptions options, Log& log);
  ~CheckpointWriter();

  // Collective. Waits for the previous save, but for this one only if the host has too little
  // memory for a snapshot. `state` must hold each element once over all ranks, and be alike in
  // every call.
  void save(Manifest manifest, const ModelDescription& model, StateShards state);

  // Throws the error of a failed save, without waiting. The failure itself stops the whole job at
  // once.
  void check();
  // Returns once the last save is published.
  void finish();
  // After `finish`: whether a request to stop ended the last save while it waited for disk space.
  bool gave_up() const { return gave_up_; }

  // Sets the kind of all later saves.
  void set_kind(SaveKind kind) { kind_ = kind; }
  // Sets one of the options' `own_files`. No save may be under way.
  void set_own_file(const std::string& name, std::string contents) {
    options_.own_files[name] = std::move(contents);
  }

 private:
  // Runs on the caller's thread: passes a request to stop to the writing thread, and logs that
  // thread's notice.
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
  std::optional<Buffer> snapshot_;  // an undefined buffer if the snapshot did not fit
  std::mutex notice_mutex_;
  std::string notice_;  // from the writing thread, which must not call the log
  std::atomic<bool> asked_to_stop_ = false;
  bool gave_up_ = false;
  SaveKind kind_ = SaveKind::kLasting;
  std::future<void> pending_;
};

}  // namespace zerotrain
