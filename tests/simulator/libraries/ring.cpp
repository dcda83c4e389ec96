#include "tests/simulator/libraries/ring.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/simulator/gpu/vector_clock.h"
#include "tests/simulator/machine.h"

namespace simulator {

Ring::Ring(const std::string& name, int size, int rank)
    : file_(Machine::current().folder() / name), size_(size), rank_(rank) {
  constexpr size_t kMembersBytes = kMostRanks * 1024;
  static_assert(sizeof(Member) * kMostRanks <= kMembersBytes);
  const size_t bytes = kMembersBytes + size * kStagingBytes;
  const int file = ::open(file_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  void* mapped = ::ftruncate(file, static_cast<off_t>(bytes)) == 0
                     ? ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                     : MAP_FAILED;
  if (mapped == MAP_FAILED) fault("cannot map ", file_);
  ::close(file);
  members_ = static_cast<Member*>(mapped);
  staging_buffers_ = static_cast<std::byte*>(mapped) + kMembersBytes;
  const Lock lock;
  own().process = Machine::current().process_index();
}

bool Ring::barrier(const std::function<void(int rank)>& while_absent) {
  const uint32_t number = ++own().barriers;
  // std::atomic's own wait does not reach other processes.
  ::syscall(SYS_futex, &own().barriers, FUTEX_WAKE, INT32_MAX);
  for (int rank = 0; rank < size_; ++rank) {
    const Member& other = member(rank);
    while (other.barriers < number) {
      const timespec pause{.tv_nsec = 10'000'000};
      ::syscall(SYS_futex, &other.barriers, FUTEX_WAIT, number - 1, &pause);
      if (other.barriers >= number) break;
      const bool gone =
          other.aborted || (number > 1 && !Machine::current().is_alive(other.process));
      if (own().aborted || (gone && other.barriers < number)) return false;
      while_absent(rank);
    }
  }
  if (number == 1) ::unlink(file_.c_str());
  return true;
}

}  // namespace simulator
