#include "checkpoint/saving/checkpoint.h"

#include "checkpoint/formats/safetensors.h"
#include "core/checksum.h"

namespace zerotrain {
namespace {

constexpr int64_t kLargestManifest = int64_t{1} << 30;

Manifest read_manifest(const Path& file) {
  if (!exists(file)) throw DamagedCheckpoint("{} is missing", file.string());
  return decode_manifest(File::open_for_reading(file).read_rest(kLargestManifest), file);
}

std::string checksum_of(const File& file, const std::function<void()>& progress) {
  Checksum checksum;
  file.for_each_chunk({0, file.size()}, [&](std::string_view chunk) {
    checksum.add(chunk);
    progress();
  });
  return checksum.hex();
}

}  // namespace

Checkpoint::Checkpoint(Path folder)
    : folder_(std::move(folder)), manifest_(read_manifest(folder_ / kManifestFile)) {}

std::shared_ptr<const File> Checkpoint::open_file(const FileRecord& record) const {
  const Path path = folder_ / record.name;
  if (!exists(path)) throw DamagedCheckpoint("{} is missing", path.string());
  auto file = std::make_shared<File>(File::open_for_reading(path));
  if (file->size() != record.bytes) {
    throw DamagedCheckpoint("{} is {}: it has {} bytes, not {}", path.string(),
                            file->size() < record.bytes ? "truncated" : "damaged", file->size(),
                            record.bytes);
  }
  return file;
}

std::vector<StoredSlice> Checkpoint::slices_in(const FileRecord& record) const {
  const std::shared_ptr<const File> file = open_file(record);
  if (!record.state) return {};
  const std::string path = file->path().string();
  SafetensorsHeader header;
  try {
    header = read_safetensors_header(*file);
  } catch (const InputError&) {
    throw DamagedCheckpoint("{} is damaged: its header cannot be read", path);
  }
  if (header.metadata["save_id"] != manifest_.save_id) {
    throw DamagedCheckpoint("{} is from another save than its manifest", path);
  }
  std::map<std::string, TensorEntry> entries;
  for (const TensorEntry& entry : header.tensors) entries[entry.name] = entry;

  std::vector<StoredSlice> slices;
  for (const Slice& slice : record.slices) {
    const TensorEntry& entry = entries[std::to_string(slices.size())];
    if (!entry.dtype || entry.shape != Shape{slice.size()}) {
      throw DamagedCheckpoint("{} is damaged: it lacks its part of {}", path, slice.tensor);
    }
    slices.push_back({slice, *entry.dtype, file, entry.offset});
  }
  return slices;
}

void Checkpoint::check_files() const {
  for (const FileRecord& record : manifest_.files) slices_in(record);
}

void Checkpoint::verify(std::optional<StateKind> only, int part, int parts,
                        const std::function<void()>& progress) const {
  int index = 0;
  for (const FileRecord& record : manifest_.files) {
    if (only && record.state && record.state != only) continue;
    if (index++ % parts != part) continue;
    slices_in(record);
    if (const auto file = open_file(record); checksum_of(*file, progress) != record.checksum) {
      throw DamagedCheckpoint("{} is damaged: it does not match its checksum",
                              file->path().string());
    }
  }
}

void Checkpoint::check_base(const std::string& fingerprint, const std::string& base_name) const {
  if (fingerprint == manifest_.base_fingerprint) return;
  throw InputError(
      "{} holds only what was trained, and {} is another model than the one that it was trained "
      "from, {}. Give that one as --model",
      folder_.string(), base_name,
      manifest_.base_model +
          (manifest_.base_revision.empty() ? "" : " at --revision " + manifest_.base_revision));
}

std::vector<StoredSlice> Checkpoint::slices(StateKind kind) const {
  std::vector<StoredSlice> all;
  for (const FileRecord& record : manifest_.files) {
    if (record.state == kind) std::ranges::move(slices_in(record), std::back_inserter(all));
  }
  return all;
}

std::optional<std::string> Checkpoint::own_file(const std::string& name) const {
  if (std::ranges::count(manifest_.files, name, &FileRecord::name) == 0) return std::nullopt;
  return File::open_for_reading(folder_ / name).read_rest();
}

}  // namespace zerotrain
