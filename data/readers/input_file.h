// Data files: finding them, and reading them as streams.
#pragma once

#include <optional>
#include <vector>

#include "core/text_decoder.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace zerotrain {

// Each name that is no file is taken as a glob, whose matches come in the order of their names.
std::vector<Path> expand_globs(const std::vector<std::string>& names);

// Throws InputError if a file starts as an archive or a table does.
void refuse_other_formats(std::string_view start, const Path& path);

// A file or a pipe, with any gzip undone. Throws InputError.
class InputFile {
 public:
  explicit InputFile(Path path);

  const Path& path() const { return path_; }
  // In lower case, and without a ".gz" after it.
  std::string extension() const;
  // How far it has come in the file as that is stored.
  int64_t position() const;

  // Appends the next stretch, as it is or as UTF-8 without a byte-order mark. False at the end.
  bool read_bytes(std::string& bytes);
  bool read_text(std::string& text);

 private:
  Path path_;
  std::shared_ptr<gzFile_s> file_;
  std::optional<TextDecoder> decoder_;
  std::string undecoded_;
};

}  // namespace zerotrain
