// Reading a data file as a stream.
#pragma once

#include <optional>
#include <vector>

#include "core/text_decoder.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace zerotrain {

// Returns the extension in lower case, ignoring a ".gz", ".zst" or the like after it.
std::string extension_of(const Path& path);

void refuse_git_pointer(std::string_view start, const Path& path);
// Throws InputError if a file starts as an archive or a table does.
void refuse_other_formats(std::string_view start, const Path& path);

// Reads a file or a pipe, and decompresses any gzip, zstd, bzip2 or LZ4. Throws InputError.
class InputFile {
 public:
  explicit InputFile(Path path);

  const Path& path() const { return path_; }
  std::string extension() const { return extension_of(path_); }
  // How many of the file's stored bytes have been read, before any decompression.
  int64_t position() const;
  // A reader that opens the file by itself reports its progress here.
  void set_position(int64_t position) { position_ = position; }

  // Both functions append the next chunk, and return false at the end. `read_text` converts the
  // chunk to UTF-8 without a byte-order mark.
  bool read_bytes(std::string& bytes);
  bool read_text(std::string& text);

 private:
  Path path_;
  std::shared_ptr<gzFile_s> file_;
  std::function<bool(std::string&)> decompress_;  // for the formats that zlib does not read
  int64_t position_ = 0;
  std::optional<TextDecoder> decoder_;
  std::string undecoded_;
};

}  // namespace zerotrain
