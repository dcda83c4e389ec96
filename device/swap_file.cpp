#include "device/swap_file.h"

#include <cstring>
#include <memory>

#include "core/error.h"
#include "core/slice.h"

namespace zerotrain {
namespace {

// Direct I/O moves whole blocks, to and from memory that is aligned to one.
constexpr int64_t kBlock = 4096;
constexpr int64_t kBounceBytes = int64_t{1} << 20;

struct alignas(kBlock) Bounce {
  std::byte bytes[kBounceBytes];
};

// How many of the first bytes need no bounce buffer.
int64_t direct_bytes(int64_t offset, const void* data, int64_t bytes) {
  const bool aligned = offset % kBlock == 0 && reinterpret_cast<uintptr_t>(data) % kBlock == 0;
  return aligned ? bytes / kBlock * kBlock : 0;
}

// Calls visit(blocks, wanted, bounce) for chunks of whole blocks that cover `bytes` of the file.
template <class Visit>
void for_each_bounce(Range bytes, const Visit& visit) {
  if (bytes.empty()) return;
  const auto bounce = std::make_unique_for_overwrite<Bounce>();
  for (int64_t begin = bytes.begin / kBlock * kBlock; begin < bytes.end; begin += kBounceBytes) {
    const Range blocks{begin, std::min(begin + kBounceBytes, round_up(bytes.end, kBlock))};
    visit(blocks, blocks.intersect(bytes), bounce->bytes);
  }
}

File create_in(const Path& folder) {
  std::error_code error;
  create_directories(folder, error);
  if (error) {
    throw InputError("cannot create the folder {} for offloading: {}. Set nvme_path to another",
                     folder.string(), error.message());
  }
  return File::create_unnamed(folder);
}

}  // namespace

SwapFile::SwapFile(const Path& folder) : file_(create_in(folder)) { file_.bypass_page_cache(); }

int64_t SwapFile::extend(int64_t bytes) {
  const int64_t reserved = round_up(bytes, kBlock);
  if (!file_.try_reserve(size_, reserved)) {
    throw CapacityError(
        "the disk that holds {} is full after {} of this rank's offloaded state. Free some space, "
        "or set nvme_path to a larger disk",
        file_.path().parent_path().string(), human_bytes(size_));
  }
  return std::exchange(size_, size_ + reserved);
}

void SwapFile::read(int64_t offset, void* data, int64_t bytes) const {
  const int64_t direct = direct_bytes(offset, data, bytes);
  file_.read_at(offset, data, direct);
  for_each_bounce({offset + direct, offset + bytes},
                  [&](Range blocks, Range wanted, std::byte* bounce) {
                    file_.read_at(blocks.begin, bounce, blocks.size());
                    std::memcpy(static_cast<std::byte*>(data) + (wanted.begin - offset),
                                bounce + (wanted.begin - blocks.begin), wanted.size());
                  });
}

void SwapFile::write(int64_t offset, const void* data, int64_t bytes) const {
  const int64_t direct = direct_bytes(offset, data, bytes);
  file_.write_at(offset, data, direct);
  for_each_bounce(
      {offset + direct, offset + bytes}, [&](Range blocks, Range wanted, std::byte* bounce) {
        if (wanted.begin > blocks.begin) file_.read_at(blocks.begin, bounce, kBlock);
        if (wanted.end < blocks.end)
          file_.read_at(blocks.end - kBlock, bounce + blocks.size() - kBlock, kBlock);
        std::memcpy(bounce + (wanted.begin - blocks.begin),
                    static_cast<const std::byte*>(data) + (wanted.begin - offset), wanted.size());
        file_.write_at(blocks.begin, bounce, blocks.size());
      });
}

}  // namespace zerotrain
