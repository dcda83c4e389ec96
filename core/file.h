// Files, with errors that name the path and the system's reason.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "zerotrain/slice.h"

namespace zerotrain {

using Path = std::filesystem::path;

// The text for the current errno.
std::string system_error_text();

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  bool valid() const { return number_ >= 0; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

// Positioned reads and writes are safe from several threads.
class File {
 public:
  // Throws InputError on failure, because the files that are opened for reading are named by the
  // user.
  static File open_for_reading(const Path& path);
  // Creates the file if need be, and keeps what it holds.
  static File open_for_writing(const Path& path);
  // Creates the file or empties it.
  static File create(const Path& path);
  // A new file that only this user can read.
  static File create_private(const Path& path);
  // A file in `folder` that only this user can read, and that is deleted when it is closed.
  static File create_unnamed(const Path& folder);
  // Opens a folder, for `sync` and locking.
  static File open_folder(const Path& path);

  const Path& path() const { return path_; }
  int64_t size() const;

  void read_at(int64_t offset, void* data, int64_t bytes) const;
  // Reads a range of bytes, and passes it to `visit` a megabyte at a time.
  void for_each_chunk(Range bytes, const std::function<void(std::string_view)>& visit) const;
  // Reads to the end of the file, whose size need not be known: it may be a pipe. Throws InputError
  // if more than `limit` bytes are left.
  std::string read_rest(int64_t limit = INT64_MAX) const;
  // Maps the file read-only. The mapping lasts until the last copy of the pointer is gone.
  std::shared_ptr<const std::byte> map() const;
  // A path by which this user's other processes on the host can open the file while it is open
  // here.
  Path shared_path() const;
  void write_at(int64_t offset, const void* data, int64_t bytes) const;
  void append(std::string_view text) const;
  void resize(int64_t bytes) const;
  // Reserves disk space, where the file system can. Returns false if there is not enough.
  bool try_reserve(int64_t offset, int64_t bytes) const;
  // Turns on direct I/O, where the file system allows it.
  void bypass_page_cache() const;
  // Returns once what was written would survive a power cut.
  void sync() const;

  // These take an exclusive advisory lock, which is held until the file is closed. Where the file
  // system has no locks, both succeed.
  void lock() const;
  bool try_lock() const;

 private:
  File(Path path, int flags, unsigned mode = 0666);
  File(Path path, Descriptor descriptor)
      : path_(std::move(path)), descriptor_(std::move(descriptor)) {}
  [[noreturn]] void fail(std::string_view action) const;

  Path path_;
  Descriptor descriptor_;
};

constexpr int64_t kLargestTextFile = int64_t{256} << 20;

// The whole file, as UTF-8 without a byte-order mark. UTF-16 with a mark is converted.
std::string read_text_file(const Path& path, int64_t limit = kLargestTextFile);

// The first `bytes` bytes of a file, undecoded. A shorter file gives fewer.
std::string read_start_of(const Path& path, int64_t bytes);

// $XDG_CACHE_HOME, or ~/.cache.
Path user_cache_folder();

// Writes and syncs a new file.
void write_file(const Path& path, std::string_view contents);

// The temporary name to write a file under: in the same folder, and no name that a user would
// choose.
Path staging_name(const Path& final_name);

// Gives a hard-linked file its own copy of the bytes. Call this before changing a file in place, so
// that a backup made with hard links stays as it was.
void break_hard_links(const Path& file);

// Gives a finished file or folder its final name, in one step that survives a crash.
void publish(const Path& finished, const Path& final_name);

}  // namespace zerotrain
