#include "runtime/output/disk_space.h"

#include "checkpoint/saving/checkpoint_folder.h"
#include "checkpoint/saving/full_disk.h"

namespace zerotrain {

int64_t checkpoint_bytes_of(const ModelDescription& model, const ZeroOptions& zero) {
  return model.stored_bytes(size_of(zero.master_dtype) + zero.moments * size_of(zero.moment_dtype));
}

int64_t saves_due(std::optional<int64_t> every, int64_t done, int64_t total) {
  return every && total > done ? ceil_div(total, *every) - done / *every : 0;
}

// An old checkpoint is deleted only once the next is complete, so one more than --keep-last may
// exist.
int64_t DiskNeeds::most_new_checkpoints() const {
  return keep_last ? std::min(saves, std::max<int64_t>(*keep_last - existing, 0) + 1) : saves;
}

int64_t DiskNeeds::bytes_on(const std::optional<Disk>& disk) const {
  const auto on_it = [&](const Path& folder, int64_t bytes) {
    return bytes > 0 && (!disk || Disk(folder) == *disk) ? static_cast<double>(bytes) : 0;
  };
  const double each = on_it(checkpoints, checkpoint_bytes);
  const auto most = static_cast<double>(most_new_checkpoints());
  const double in_the_end =
      keep_last && existing + saves > *keep_last ? std::max(most - 1, 0.0) : most;
  const double bytes =
      on_it(cache, cache_bytes) +
      std::max(most * each, in_the_end * each + on_it(export_folder, export_bytes));
  return static_cast<int64_t>(std::min(bytes, 0x1p62));
}

std::optional<std::string> DiskNeeds::shortage() const {
  for (const Path& folder : {checkpoints, export_folder, cache}) {
    if (folder.empty()) continue;
    const Disk disk(folder);
    if (bytes_on(disk) <= disk.free_bytes()) continue;
    std::vector<std::string> parts;
    if (export_bytes > 0)
      parts.push_back(formatted("the export takes {}", human_bytes(export_bytes)));
    if (saves > 0) {
      parts.push_back(formatted("{} at once, of {} each",
                                counted(most_new_checkpoints(), "checkpoint"),
                                human_bytes(checkpoint_bytes)));
    }
    if (cache_bytes > 0)
      parts.push_back(formatted("the token cache about {}", human_bytes(cache_bytes)));
    return formatted(
        "the disk of {} has {} free, and this run needs {} of it: {}. Make room for {} more{}, or "
        "choose another {}",
        disk.folder().string(), human_bytes(disk.free_bytes()), human_bytes(bytes_on(disk)),
        join(parts), human_bytes(bytes_on(disk) - disk.free_bytes()),
        most_new_checkpoints() > 2 ? ", keep fewer checkpoints with --keep-last" : "",
        folder == cache ? "--data-cache" : "--output");
  }
  return std::nullopt;
}

DiskReserve::DiskReserve(const DiskNeeds& needs, bool skips_fit_check, Job& job, Log& log)
    : needs_(needs), job_(job), log_(log) {
  if (job.rank() == 0) {
    const std::optional<std::string> shortage = needs.shortage();
    if (shortage && !skips_fit_check)
      throw CapacityError("{}. --no-fit-check tries anyway", *shortage);
    if (try_to_take(needs.checkpoint_bytes)) {
      held_for_checkpoint_ = needs.checkpoint_bytes;
    } else {
      log.warning(
          formatted("the disk has no space for a checkpoint of {}, so a run that is stopped early "
                    "cannot be resumed",
                    human_bytes(needs.checkpoint_bytes)));
      if (!try_to_take(0)) needs_.export_bytes = 0;
    }
  }
  job.barrier();
}

bool DiskReserve::try_to_take(int64_t checkpoint_bytes) {
  const Disk of_export(needs_.export_folder);
  const Disk of_checkpoints(needs_.checkpoints);
  std::vector<std::pair<Path, int64_t>> wanted = {{of_export.folder(), needs_.export_bytes},
                                                  {of_checkpoints.folder(), checkpoint_bytes}};
  if (of_export == of_checkpoints)
    wanted = {{of_checkpoints.folder(), std::max(needs_.export_bytes, checkpoint_bytes)}};
  std::vector<File> files;
  for (const auto& [folder, bytes] : wanted) {
    if (bytes == 0) continue;
    if (Disk(folder).free_bytes() < bytes ||
        !files.emplace_back(File::create_unnamed(folder)).try_reserve(0, bytes))
      return false;
  }
  const std::scoped_lock lock(mutex_);
  files_ = std::move(files);
  released_ = false;
  return true;
}

// The files are truncated first, since some file systems free a closed file's space only later.
void DiskReserve::release() {
  const std::scoped_lock lock(mutex_);
  for (const File& file : std::exchange(files_, {})) file.resize(0);
  released_ = true;
}

void DiskReserve::release_unless_the_export_fits_beside() {
  if (Disk(needs_.export_folder).free_bytes() <= needs_.export_bytes) release();
}

// The extra space is held while the checkpoint is written beside it, so the disk needs twice the
// checkpoint's size.
bool DiskReserve::try_to_take_extra() {
  const Disk disk(needs_.checkpoints);
  if (disk.free_bytes() < 2 * needs_.checkpoint_bytes) return false;
  File file = File::create_unnamed(disk.folder());
  if (!file.try_reserve(0, needs_.checkpoint_bytes)) return false;
  const std::scoped_lock lock(mutex_);
  extra_ = std::move(file);
  return true;
}

bool DiskReserve::release_extra() {
  const std::scoped_lock lock(mutex_);
  const std::optional<File> extra = std::exchange(extra_, std::nullopt);
  if (extra) extra->resize(0);
  return extra.has_value();
}

bool DiskReserve::prepare_for_checkpoint() {
  const bool tight = job_.rank() == 0 && !try_to_take_extra();
  if (tight && Disk(needs_.checkpoints).free_bytes() < needs_.checkpoint_bytes) release();
  return job_.exchange(tight ? "tight" : "").front() != "tight";
}

void DiskReserve::release_for_checkpoint() {
  if (!release_extra()) release();
}

void DiskReserve::checkpoint_is_written() { release_extra(); }

bool DiskReserve::has_space_only_for_export() {
  const bool only =
      job_.rank() == 0 && held_for_checkpoint_ == 0 && needs_.export_bytes > 0 &&
      Disk(needs_.checkpoints).free_bytes() + needs_.export_bytes < needs_.checkpoint_bytes;
  return job_.exchange(only ? "only" : "").front() == "only";
}

// An automatic checkpoint that replaces another may borrow the reserve.
bool DiskReserve::has_space_for_automatic_checkpoint() {
  const bool fits =
      job_.rank() == 0 &&
      (Disk(needs_.checkpoints).free_bytes() >= needs_.checkpoint_bytes ||
       (held_for_checkpoint_ > 0 && replaceable_checkpoint(needs_.checkpoints, INT64_MAX)));
  return job_.exchange(fits ? "fits" : "").front() == "fits";
}

bool DiskReserve::restore(const std::function<bool()>& is_asked_to_stop) {
  bool restored = false;
  PatientWrite(
      job_, [&](const std::string& value) { return job_.exchange(value); },
      formatted("the next checkpoint or the export ({})",
                human_bytes(std::max(needs_.checkpoint_bytes, needs_.export_bytes))),
      [&](const std::string& message) { log_.warning(message); })
      .on_first_rank([&] {
        restored = !released_ || try_to_take(held_for_checkpoint_);
        if (restored || is_asked_to_stop()) return;
        throw DiskFull("the last step is saved in {}, and now its disk is full",
                       needs_.checkpoints.string());
      });
  return job_.exchange(restored ? "restored" : "").front() == "restored";
}

}  // namespace zerotrain
