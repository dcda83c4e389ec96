// Reading a data file as a stream.
#pragma once

#include <optional>
#include <vector>

#include "core/text_decoder.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace zerotrain {

// In lower case, and without a ".gz", ".zst" or the like after it.
std::string extension_of(const Path& path);

void refuse_git_pointer(std::string_view start, const Path& path);
// Throws InputError if a file starts as an archive or a table does.
void refuse_other_formats(std::string_view start, const Path& path);

// A file or a pipe, with any gzip, zstd, bzip2 or LZ4 undone. Throws InputError.
class InputFile {
 public:
  explicit InputFile(Path path);

  const Path& path() const { return path_; }
  std::string extension() const { return extension_of(path_); }
  // How far it has come in the file as that is stored.
  int64_t position() const;
  // For a reader that opens it by itself.
  void set_position(int64_t position) { position_ = position; }

  // Appends the next stretch, as it is or as UTF-8 without a byte-order mark. False at the end.
  bool read_bytes(std::string& bytes);
  bool read_text(std::string& text);

 private:
  Path path_;
  std::shared_ptr<gzFile_s> file_;
  std::function<bool(std::string&)> decompress_;  // what zlib does not
  int64_t position_ = 0;
  std::optional<TextDecoder> decoder_;
  std::string undecoded_;
};

}  // namespace zerotrain
