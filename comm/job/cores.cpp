#include "comm/job/cores.h"

#include <sched.h>

#include <fstream>

#include "core/file.h"
#include "core/slice.h"

namespace zerotrain {
namespace {

int first_number_in(int core, const char* file) {
  int number = 0;
  std::ifstream(formatted("/sys/devices/system/cpu/cpu{}/topology/{}", core, file)) >> number;
  return number;
}

}  // namespace

std::vector<int> usable_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {0};
  std::vector<std::tuple<int, int, int>> places;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed))
      places.emplace_back(first_number_in(core, "physical_package_id"),
                          first_number_in(core, "thread_siblings_list"), core);
  }
  std::ranges::sort(places);
  std::vector<int> cores(places.size());
  std::ranges::transform(places, cores.begin(),
                         [](const auto& place) { return std::get<2>(place); });
  return cores;
}

CoreShare share_of_cores(Job& job) {
  const std::vector<int> cores = usable_cores();
  if (job.size() == 1) return {cores};
  const std::string own = read_text_file("/proc/sys/kernel/random/boot_id") + join(cores);
  const std::vector<std::string> all = job.exchange(own);
  const int64_t sharers = std::ranges::count(all, own);
  const int64_t index = std::count(all.begin(), all.begin() + job.rank(), own);
  const int64_t each = std::ssize(cores) / sharers;
  if (each == 0) return {{cores[index % cores.size()]}};
  // All ranks get equally many cores, since a step takes as long as its slowest rank.
  return {{cores.begin() + index * each, cores.begin() + (index + 1) * each}, /*exclusive=*/true};
}

void bind_to(const std::vector<int>& cores) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int core : cores) CPU_SET(core, &set);
  sched_setaffinity(0, sizeof set, &set);  // if that is forbidden, the rank only runs slower
}

}  // namespace zerotrain
