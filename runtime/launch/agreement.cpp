#include "runtime/launch/agreement.h"

#include <random>

namespace zerotrain {
namespace {

constexpr double kSecondsForAFileToShow = 3;  // a network file system may lag

}  // namespace

void check_same(const Json& facts, Job& job) {
  const std::vector<std::string> all = job.exchange(indented(facts));
  const Json first = Json::parse(all.front());
  for (int rank = 1; rank < job.size(); ++rank) {
    const Json theirs = Json::parse(all[rank]);
    for (const Json* side : {&first, &theirs}) {
      for (const auto& [key, value] : side->items()) {
        const auto in = [&](const Json& of) { return of.value(key, Json()); };
        if (in(first) == in(theirs)) continue;
        throw InputError(
            "the ranks disagree on {}: rank 0 on {} has {}, and rank {} on {} has {}. Give all "
            "hosts the same config, flags, model and data",
            key, job.host_of(0), excerpt(in(first)), rank, job.host_of(rank), excerpt(in(theirs)));
      }
    }
  }
}

void check_shared_folder(const Path& folder, Job& job) {
  if (job.size() == 1) return;
  const std::string name =
      job.exchange(formatted(".zerotrain-probe-{:x}", std::random_device()())).front();
  const Path full_path = absolute(folder / ".").lexically_normal().parent_path();
  std::error_code error;
  if (job.rank() == 0) File::create(full_path / name);
  job.barrier();
  // Listing the parent makes NFS forget that the folder was missing.
  const auto shows = [&] {
    const std::filesystem::directory_iterator listing(full_path.parent_path(), error);
    return exists(full_path / name, error);
  };
  const std::vector<std::string> seen =
      job.exchange(poll_until(shows, kSecondsForAFileToShow) ? "yes" : "");
  if (job.rank() == 0) remove(full_path / name, error);
  job.barrier();
  if (const auto blind = std::ranges::find(seen, ""); blind != seen.end()) {
    const auto rank = static_cast<int>(blind - seen.begin());
    throw InputError(
        "--output {} is not shared: rank {} on {} does not see what rank 0 on {} writes there. "
        "Name a folder on a file system that all hosts mount",
        folder.string(), rank, job.host_of(rank), job.host_of(0));
  }
}

}  // namespace zerotrain
