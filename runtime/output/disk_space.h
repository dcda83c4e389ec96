// The room that a run's results need on their disks.
#pragma once

#include "checkpoint/pretrained/model_description.h"
#include "comm/job/job.h"
#include "core/disk.h"
#include "zero/options.h"
#include "zerotrain/observer.h"

namespace zerotrain {

struct DiskNeeds {
  Path export_folder;
  int64_t export_bytes = 0;
  Path checkpoints;
  int64_t checkpoint_bytes = 0;
  int64_t saves = 0;  // that are still due
  std::optional<int64_t> keep_last;
  int64_t existing = 0;  // checkpoints, which count towards that
  Path cache;
  int64_t cache_bytes = 0;  // that are still to be written

  // At the worst moment, on all their disks together.
  int64_t total_bytes() const { return bytes_on(std::nullopt); }
  // What is lacking and the remedy; nothing if all fits.
  std::optional<std::string> shortage() const;

 private:
  int64_t most_new_checkpoints() const;
  int64_t bytes_on(const std::optional<Disk>& disk) const;
};

int64_t checkpoint_bytes_of(const ModelDescription& model, const ZeroOptions& zero);
// In the steps after `done`, up to `total`.
int64_t saves_due(std::optional<int64_t> every, int64_t done, int64_t total);

// Room for one checkpoint or the export, which rank 0 holds in unnamed files while a run trains, so
// that nobody else takes it.
class DiskReserve {
 public:
  // Collective. Throws CapacityError if the run's results do not fit, unless it `insists`.
  DiskReserve(const DiskNeeds& needs, bool insists, Job& job, Log& log);

  // Safe from any thread.
  void release();
  // Room that is released early could go to whoever is filling the disk.
  void release_unless_the_export_fits_beside();
  // Collective. A checkpoint that is written while training goes on must not fall back on the
  // reserve, which is for those later steps, so it gets spare room of its own. Returns false if the
  // disk has none: then training must wait for the write, and `restore` after it.
  bool prepare_for_checkpoint();
  // These two are safe from any thread.
  void make_room_for_checkpoint();
  void checkpoint_is_written();
  // Collective. Waits for the room, and throws DiskFull if there is none in time. Returns false if
  // it is asked to stop first.
  bool restore(const std::function<bool()>& is_asked_to_stop);
  // Collective.
  bool has_room_only_for_the_export();
  // Collective. Whether a checkpoint that the run can do without would leave it its reserve.
  bool has_room_for_automatic_checkpoint();

 private:
  bool try_to_take(int64_t checkpoint_bytes);
  bool try_to_take_spare();
  // Returns whether there was any.
  bool release_spare();

  DiskNeeds needs_;
  Job& job_;
  Log& log_;
  int64_t held_for_checkpoint_ = 0;
  std::mutex mutex_;  // guards these three
  std::vector<File> files_;
  std::optional<File> spare_;
  bool released_ = false;
};

}  // namespace zerotrain
