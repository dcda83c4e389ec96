#include "device/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>

#include "core/file.h"

namespace zerotrain {
namespace {

// The number after the word `label` in a file. With no label, the number that the file starts with.
std::optional<int64_t> number_in(const Path& file, std::string_view label = "") {
  std::ifstream words(file);
  for (std::string word; !label.empty() && words >> word && word != label;) {
  }
  int64_t number = 0;
  return words >> number ? std::optional(number) : std::nullopt;
}

// The bytes left under a cgroup's limit. The page cache counts as used, but the kernel frees it
// before it kills a process.
std::optional<int64_t> available_in_cgroup(const Path& group, const char* limit_file,
                                           const char* usage_file) {
  const std::optional<int64_t> limit = number_in(group / limit_file);
  if (!limit) return std::nullopt;
  const Path statistics = group / "memory.stat";
  const int64_t cache = number_in(statistics, "inactive_file").value_or(0) +
                        number_in(statistics, "active_file").value_or(0);
  return *limit - std::max<int64_t>(number_in(group / usage_file).value_or(0) - cache, 0);
}

}  // namespace

int64_t available_host_memory() {
  constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();
  int64_t available =
      number_in("/proc/meminfo", "MemAvailable:").value_or(kUnlimited / 1024) * 1024;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const bool version2 = line.starts_with("0::");
    if (!version2 && line.find(":memory:") == std::string::npos) continue;
    // Every ancestor's limit applies too.
    for (Path name = Path(line.substr(line.rfind(':') + 1)).relative_path();;
         name = name.parent_path()) {
      const std::optional<int64_t> in_group =
          version2 ? available_in_cgroup("/sys/fs/cgroup" / name, "memory.max", "memory.current")
                   : available_in_cgroup("/sys/fs/cgroup/memory" / name, "memory.limit_in_bytes",
                                         "memory.usage_in_bytes");
      available = std::min(available, in_group.value_or(kUnlimited));
      if (name.empty()) break;
    }
  }
  return std::max<int64_t>(available, 0);
}

int64_t peak_resident_memory() {
  return number_in("/proc/self/status", "VmHWM:").value_or(0) * 1024;
}

int64_t oom_kill_count() { return number_in("/proc/vmstat", "oom_kill").value_or(0); }

std::optional<int64_t> free_shared_memory() {
  std::error_code error;
  const auto available = static_cast<int64_t>(std::filesystem::space("/dev/shm", error).available);
  return error ? std::nullopt : std::optional(available);
}

std::shared_ptr<void> map_pages(int64_t bytes) {
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  ::madvise(data, bytes, MADV_HUGEPAGE);
  return {data, [bytes](void* mapped) { ::munmap(mapped, bytes); }};
}

}  // namespace zerotrain
