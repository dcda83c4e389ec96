#include "core/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "core/error.h"
#include "core/text_decoder.h"

namespace zerotrain {
namespace {

[[noreturn]] void fail_to(const std::string& action) {
  const bool full = errno == ENOSPC || errno == EDQUOT;
  const std::string message = formatted("cannot {}: {}", action, system_error_text());
  if (full) throw DiskFull("{}", message);
  throw Error("{}", message);
}

}  // namespace

std::string system_error_text() { return std::generic_category().message(errno); }

Descriptor::~Descriptor() {
  if (valid()) ::close(number_);
}

File::File(Path path, int flags, unsigned mode)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, mode)) {
  if (descriptor_.valid()) return;
  if (flags == O_RDONLY)
    throw InputError("cannot read {}: {}", path_.string(), system_error_text());
  fail("open");
}

File File::open_for_reading(const Path& path) {
  std::error_code ignored;
  if (is_directory(path, ignored)) throw InputError("{} is a folder; name a file", path.string());
  return {path, O_RDONLY};
}

File File::open_for_writing(const Path& path) { return {path, O_RDWR | O_CREAT}; }

File File::create(const Path& path) { return {path, O_RDWR | O_CREAT | O_TRUNC}; }

File File::create_private(const Path& path) { return {path, O_RDWR | O_CREAT | O_EXCL, 0600}; }

File File::create_unnamed(const Path& folder) {
  std::string name = folder / "zerotrain-XXXXXX";
  Descriptor descriptor(::open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (!descriptor.valid()) {  // not every file system has O_TMPFILE
    descriptor = Descriptor(::mkostemp(name.data(), O_CLOEXEC));
    if (!descriptor.valid())
      throw InputError("cannot create a file in {}: {}", folder.string(), system_error_text());
    ::unlink(name.c_str());
  }
  return {folder / "(unnamed file)", std::move(descriptor)};
}

File File::open_folder(const Path& path) { return {path, O_RDONLY | O_DIRECTORY}; }

void File::fail(std::string_view action) const {
  fail_to(formatted("{} {}", action, path_.string()));
}

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_.get(), &status) != 0) fail("measure");
  return status.st_size;
}

void File::read_at(int64_t offset, void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        ::pread(descriptor_.get(), static_cast<char*>(data) + done, bytes - done, offset + done);
    if (count == 0) throw InputError("{} ends early, at byte {}", path_.string(), offset + done);
    if (count < 0 && errno != EINTR) fail("read");
    done += std::max<ssize_t>(count, 0);
  }
}

void File::for_each_chunk(Range bytes, const std::function<void(std::string_view)>& visit) const {
  constexpr int64_t kChunkBytes = int64_t{1} << 20;
  std::string chunk;
  for (int64_t at = bytes.begin; at < bytes.end; at += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, bytes.end - at));
    read_at(at, chunk.data(), std::ssize(chunk));
    visit(chunk);
  }
}

std::string File::read_rest(int64_t limit) const {
  std::string contents;
  const auto check = [&](int64_t bytes) {
    if (bytes > limit)
      throw InputError("{} is larger than {}, the limit for a file of its kind", path_.string(),
                       human_bytes(limit));
  };
  check(size());
  contents.reserve(size());
  std::array<char, 65536> chunk{};
  while (const ssize_t count = ::read(descriptor_.get(), chunk.data(), chunk.size())) {
    if (count < 0 && errno != EINTR) fail("read");
    contents.append(chunk.data(), std::max<ssize_t>(count, 0));
    check(std::ssize(contents));
  }
  return contents;
}

std::shared_ptr<const std::byte> File::map() const {
  const int64_t bytes = size();
  void* data = ::mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor_.get(), 0);
  if (data == MAP_FAILED) fail("map");
  return {static_cast<const std::byte*>(data),
          [=](const std::byte* /*same*/) { ::munmap(data, bytes); }};
}

Path File::shared_path() const {
  return formatted("/proc/{}/fd/{}", ::getpid(), descriptor_.get());
}

void File::write_at(int64_t offset, const void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = ::pwrite(descriptor_.get(), static_cast<const char*>(data) + done,
                                   bytes - done, offset + done);
    if (count < 0 && errno != EINTR) fail("write");
    done += std::max<ssize_t>(count, 0);
  }
}

void File::append(std::string_view text) const { write_at(size(), text.data(), std::ssize(text)); }

void File::resize(int64_t bytes) const {
  if (::ftruncate(descriptor_.get(), bytes) != 0) fail("write");
}

bool File::try_reserve(int64_t offset, int64_t bytes) const {
  while (::fallocate(descriptor_.get(), 0, offset, bytes) != 0) {
    if (errno == ENOSPC || errno == EDQUOT || errno == EFBIG) return false;
    if (errno == EINTR) continue;
    resize(std::max(size(), offset + bytes));
    break;
  }
  return true;
}

void File::bypass_page_cache() const { ::fcntl(descriptor_.get(), F_SETFL, O_DIRECT); }

void File::sync() const {
  // EINVAL: this file system has nothing to sync for this kind of file.
  if (::fsync(descriptor_.get()) != 0 && errno != EINVAL) fail("write");
}

void File::lock() const {
  while (::flock(descriptor_.get(), LOCK_EX) != 0 && errno == EINTR) {
  }
}

bool File::try_lock() const {
  return ::flock(descriptor_.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

std::string read_text_file(const Path& path, int64_t limit) {
  std::string bytes = File::open_for_reading(path).read_rest(limit);
  std::string text;
  TextDecoder(bytes, path).decode(bytes, text, /*more=*/false);
  return text;
}

Path user_cache_folder() {
  return environment("XDG_CACHE_HOME").value_or(environment("HOME").value_or(".") + "/.cache");
}

void write_file(const Path& path, std::string_view contents) {
  const File file = File::create(path);
  file.append(contents);
  file.sync();
}

std::string read_start_of(const Path& path, int64_t bytes) {
  const File file = File::open_for_reading(path);
  std::string start(std::min(bytes, file.size()), '\0');
  file.read_at(0, start.data(), std::ssize(start));
  return start;
}

void break_hard_links(const Path& file) {
  if (!is_regular_file(symlink_status(file)) || hard_link_count(file) == 1) return;
  copy_file(file, staging_name(file), std::filesystem::copy_options::overwrite_existing);
  publish(staging_name(file), file);
}

Path staging_name(const Path& final_name) {
  return final_name.parent_path() /
         formatted(".{}.zerotrain-partial", final_name.filename().string());
}

void publish(const Path& finished, const Path& final_name) {
  if (is_directory(finished)) File::open_folder(finished).sync();
  if (::rename(finished.c_str(), final_name.c_str()) != 0)
    fail_to(formatted("rename {} to {}", finished.string(), final_name.string()));
  File::open_folder(absolute(final_name).parent_path()).sync();
}

}  // namespace zerotrain
