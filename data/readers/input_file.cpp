#include "data/readers/input_file.h"

#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "data/readers/tables.h"

namespace zerotrain {
namespace {

constexpr unsigned kBytesOfARead = 1 << 16;

// Reads through zlib, which passes a file that is not gzip through unchanged.
bool read_chunk(gzFile file, std::string& bytes) {
  const size_t before = bytes.size();
  bytes.resize(before + kBytesOfARead);
  const int count = gzread(file, &bytes[before], kBytesOfARead);
  int status = Z_OK;
  const char* reason = gzerror(file, &status);
  if (status != Z_OK) throw InputError("cannot read {}. Copy or download it again", reason);
  bytes.resize(before + count);
  return count > 0;
}

class ZstdStream {
 public:
  ZstdStream(gzFile file, Path path)
      : file_(file), path_(std::move(path)), context_(ZSTD_createDCtx(), ZSTD_freeDCtx) {
    // `zstd --long` writes larger windows than a decoder takes by default.
    ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax,
                           ZSTD_dParam_getBounds(ZSTD_d_windowLogMax).upperBound);
  }

  bool operator()(std::string& bytes) {
    const size_t before = bytes.size();
    bytes.resize(before + kBytesOfARead);
    ZSTD_outBuffer output{&bytes[before], kBytesOfARead, 0};
    while (output.pos == 0) {
      const bool has_input = !compressed_.empty() || read_chunk(file_, compressed_);
      if (!has_input && !is_inside_frame_) break;
      ZSTD_inBuffer input{compressed_.data(), compressed_.size(), 0};
      const size_t status = ZSTD_decompressStream(context_.get(), &output, &input);
      if (ZSTD_isError(status) != 0) fail(ZSTD_getErrorName(status));
      is_inside_frame_ = status != 0;
      if (!has_input && output.pos == 0 && is_inside_frame_) fail("unexpected end of file");
      compressed_.erase(0, input.pos);
    }
    bytes.resize(before + output.pos);
    return output.pos > 0;
  }

 private:
  [[noreturn]] void fail(const char* reason) const {
    throw InputError("cannot read {}: {}. Copy or download it again", path_.string(), reason);
  }

  gzFile file_;
  Path path_;
  std::shared_ptr<ZSTD_DCtx> context_;
  std::string compressed_;
  bool is_inside_frame_ = false;
};

}  // namespace

std::string extension_of(const Path& path) {
  constexpr std::array kCompressed = {".gz",  ".gzip", ".zst", ".zstd",
                                      ".bz2", ".lz4",  ".xz",  ".zip"};
  const Path name = lowercase(path.filename().string());
  return (std::ranges::count(kCompressed, name.extension().string()) > 0 ? name.stem() : name)
      .extension();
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
      std::tuple("BZh91AY"sv, "bzip2", "Name it as in *.jsonl.bz2")};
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
  const std::string suffix = lowercase(path_.extension().string());
  if (suffix == ".zst" || suffix == ".zstd") decompress_ = ZstdStream(opened, path_);
  if (suffix != ".bz2" && suffix != ".lz4") return;
  with_table_reader(path_, [&](const TableReader& reader) {
    decompress_ = [path = path_, source = reader.decompress(path_, suffix.substr(1))](auto& bytes) {
      bool more = false;
      with_table_reader(path, [&](const TableReader& /*reader*/) { more = source(bytes); });
      return more;
    };
  });
}

int64_t InputFile::position() const { return std::max<int64_t>(gzoffset(file_.get()), position_); }

bool InputFile::read_bytes(std::string& bytes) {
  return decompress_ ? decompress_(bytes) : read_chunk(file_.get(), bytes);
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
