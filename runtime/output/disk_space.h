// The disk space that a run's checkpoints, export and token cache need.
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
  int64_t saves = 0;  // checkpoints that are still to be saved
  std::optional<int64_t> keep_last;
  int64_t existing = 0;  // checkpoints on disk, which count towards `keep_last`
  Path cache;
  int64_t cache_bytes = 0;  // the part of the token cache that is still to be written

  // The peak need, on all the disks together.
  int64_t total_bytes() const { return bytes_on(std::nullopt); }
  // Says how much space is lacking and what to do about it; nothing if everything fits.
  std::optional<std::string> shortage() const;

 private:
  int64_t most_new_checkpoints() const;
  int64_t bytes_on(const std::optional<Disk>& disk) const;
};

int64_t checkpoint_bytes_of(const ModelDescription& model, const ZeroOptions& zero);
// Counts the checkpoints that are due after step `done`, up to step `total`.
int64_t saves_due(std::optional<int64_t> every, int64_t done, int64_t total);

// Disk space for one checkpoint or the export. Rank 0 holds it in unnamed files while a run trains,
// so that no other process takes it.
class DiskReserve {
 public:
  // Collective. Throws CapacityError if the run's results do not fit, unless `skips_fit_check`.
  DiskReserve(const DiskNeeds& needs, bool skips_fit_check, Job& job, Log& log);

  // Frees the reserve. Safe from any thread.
  void release();
  // Keeps the reserve if the export fits without it, since space that is released early could go to
  // whoever is filling the disk.
  void release_unless_the_export_fits_beside();
  // Collective. A checkpoint that is written while training goes on must not fall back on the
  // reserve, which is for those later steps, so it gets extra space of its own. Returns false if
  // the disk has none: then training must wait for the write, and call `restore` after it.
  bool prepare_for_checkpoint();
  // Frees the checkpoint's extra space, or the reserve if it has none. Safe from any thread.
  void release_for_checkpoint();
  // Frees the checkpoint's extra space. Safe from any thread.
  void checkpoint_is_written();
  // Collective. Takes the reserve again, and waits for the space if need be. Throws DiskFull if
  // there is none in time. Returns false if the run is asked to stop first.
  bool restore(const std::function<bool()>& is_asked_to_stop);
  // Collective. Whether the reserve holds the export, while a checkpoint would not fit.
  bool has_space_only_for_export();
  // Collective. Whether the run can save an automatic checkpoint and still have its reserve
  // afterwards.
  bool has_space_for_automatic_checkpoint();

 private:
  bool try_to_take(int64_t checkpoint_bytes);
  bool try_to_take_extra();
  // Returns whether any extra space was held.
  bool release_extra();

  DiskNeeds needs_;
  Job& job_;
  Log& log_;
  int64_t held_for_checkpoint_ = 0;
  std::mutex mutex_;  // guards `files_`, `extra_` and `released_`
  std::vector<File> files_;
  std::optional<File> extra_;
  bool released_ = false;
};

}  // namespace zerotrain
