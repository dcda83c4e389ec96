#include "data/readers/input_file.h"

#include <zlib.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "data/readers/tables.h"

namespace zerotrain {
namespace {

constexpr unsigned kStretch = 1 << 16;

bool is_zstd(const Path& path) {
  const std::string extension = lowercase(path.extension().string());
  return extension == ".zst" || extension == ".zstd";
}

}  // namespace

std::string extension_of(const Path& path) {
  const Path name = lowercase(path.filename().string());
  return (name.extension() == ".gz" || is_zstd(name) ? name.stem() : name).extension();
}

void refuse_git_pointer(std::string_view start, const Path& path) {
  if (start.starts_with("version https://git-lfs"))
    throw InputError("{} is a Git LFS pointer, not the data; run \"git lfs pull\"", path.string());
}

void refuse_other_formats(std::string_view start, const Path& path) {
  using namespace std::string_view_literals;
  constexpr const char* kUnpack =
      "Unpack it, or save it as JSON Lines or CSV, plain or with gzip or zstd";
  constexpr std::array kFormats = {
      std::tuple("PAR1"sv, "Parquet", "Name it *.parquet"),
      std::tuple("ARROW1"sv, "Arrow", "Name it *.arrow"),
      std::tuple("\x28\xB5\x2F\xFD"sv, "zstd", "Name it as in *.jsonl.zst"),
      std::tuple("PK\3\4"sv, "zip", kUnpack),
      std::tuple("\xFD\x37zXZ"sv, "xz", kUnpack),
      std::tuple("BZh91AY"sv, "bzip2", kUnpack)};
  for (const auto& [magic, name, remedy] : kFormats) {
    if (start.starts_with(magic))
      throw InputError("{} is a {} file. {}", path.string(), name, remedy);
  }
  refuse_git_pointer(start, path);
}

InputFile::InputFile(Path path) : path_(std::move(path)) {
  gzFile opened = gzopen(path_.c_str(), "rbe");
  if (opened == nullptr)
    throw InputError("cannot read {}: {}", path_.string(), system_error_text());
  file_ = {opened, gzclose};
  if (is_zstd(path_))
    with_table_reader(path_, [&](const TableReader& reader) { zstd_ = reader.open_zstd(path_); });
}

int64_t InputFile::position() const { return std::max<int64_t>(gzoffset(file_.get()), position_); }

bool InputFile::read_bytes(std::string& bytes) {
  if (zstd_) {
    bool more = false;
    with_table_reader(path_, [&](const TableReader& /*reader*/) { more = zstd_(bytes); });
    return more;
  }
  const size_t before = bytes.size();
  bytes.resize(before + kStretch);
  const int count = gzread(file_.get(), &bytes[before], kStretch);
  int status = Z_OK;
  const char* reason = gzerror(file_.get(), &status);
  if (status != Z_OK) throw InputError("cannot read {}. Copy or download it again", reason);
  bytes.resize(before + count);
  return count > 0;
}

bool InputFile::read_text(std::string& text) {
  const bool more = read_bytes(undecoded_);
  if (!decoder_) {
    refuse_other_formats(undecoded_, path_);
    decoder_.emplace(undecoded_, path_);
  }
  if (undecoded_.empty()) return more;
  decoder_->decode(undecoded_, text, more);
  return true;
}

}  // namespace zerotrain
