#include "data/readers/input_file.h"

#include <glob.h>
#include <zlib.h>

#include <algorithm>
#include <array>

#include "core/error.h"

namespace zerotrain {
namespace {

constexpr unsigned kStretch = 1 << 16;

}  // namespace

void refuse_other_formats(std::string_view start, const Path& path) {
  using namespace std::string_view_literals;
  constexpr std::array kFormats = {
      std::pair("PAR1"sv, "Parquet"),   std::pair("ARROW1"sv, "Arrow"),
      std::pair("PK\3\4"sv, "zip"),     std::pair("\x28\xB5\x2F\xFD"sv, "zstd"),
      std::pair("\xFD\x37zXZ"sv, "xz"), std::pair("BZh91AY"sv, "bzip2")};
  for (const auto& [magic, name] : kFormats) {
    if (start.starts_with(magic))
      throw InputError("{} is a {} file. Save it as JSON Lines in UTF-8, plain or with gzip",
                       path.string(), name);
  }
  if (start.starts_with("version https://git-lfs"))
    throw InputError("{} is a Git LFS pointer, not the data; run \"git lfs pull\"", path.string());
}

std::vector<Path> expand_globs(const std::vector<std::string>& names) {
  std::vector<Path> files;
  for (const std::string& name : names) {
    std::error_code ignored;
    if (exists(Path(name), ignored) || name.find_first_of("*?[{") == std::string::npos) {
      files.emplace_back(name);
      continue;
    }
    if (name.find("**") != std::string::npos)
      throw InputError("{} has **, which is not implemented. Give a * for each level of folders",
                       name);
    glob_t found{};
    const std::unique_ptr<glob_t, decltype(&globfree)> owner(&found, globfree);
    if (::glob(name.c_str(), GLOB_BRACE | GLOB_NOSORT, nullptr, &found) != 0)
      throw InputError("no file matches {}", name);
    const auto first = files.insert(files.end(), found.gl_pathv, found.gl_pathv + found.gl_pathc);
    std::sort(first, files.end());
  }
  return files;
}

InputFile::InputFile(Path path) : path_(std::move(path)) {
  std::error_code ignored;
  if (is_directory(path_, ignored))
    throw InputError("{0} is a folder; name its files, as in '{0}/*.jsonl'", path_.string());
  gzFile opened = gzopen(path_.c_str(), "rbe");
  if (opened == nullptr)
    throw InputError("cannot read {}: {}", path_.string(), system_error_text());
  file_ = {opened, gzclose};
}

std::string InputFile::extension() const {
  const Path name = lowercase(path_.filename().string());
  return (name.extension() == ".gz" ? name.stem() : name).extension();
}

int64_t InputFile::position() const { return std::max<int64_t>(gzoffset(file_.get()), 0); }

bool InputFile::read_bytes(std::string& bytes) {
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
