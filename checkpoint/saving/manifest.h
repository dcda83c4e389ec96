// manifest.json, which says all that there is to know about a checkpoint: nothing is inferred from
// file names. docs/guides/checkpoints.md describes the format.
#pragma once

#include "checkpoint/export/export.h"
#include "checkpoint/saving/progress.h"
#include "core/json.h"
#include "zero/optimizer.h"

namespace zerotrain {

constexpr int kCheckpointVersion = 1;
constexpr const char* kManifestFile = "manifest.json";
constexpr const char* kPassThroughFile = "carried.safetensors";

// A checkpoint's files are not as they were written.
class DamagedCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

std::string_view name_of(StateKind kind);

struct FileRecord {
  std::string name;  // relative to the checkpoint
  int64_t bytes = 0;
  std::string checksum;
  // A shard holds one kind of state: its tensor "i" has the elements of `slices[i]`. The other
  // files are the model's config and tokenizer.
  std::optional<StateKind> state;
  std::vector<Slice> slices;
};

struct Manifest {
  std::string save_id;  // also in each shard, so that shards of different saves cannot pass for one
  int ranks = 1;        // how many ranks wrote it; any number can read it
  EngineProgress engine;
  DataProgress data;
  std::string base_fingerprint;  // the starting weights' fingerprint; empty from scratch
  std::string base_model;        // the folder or hub name of the starting weights
  std::string base_revision;     // the commit, if `base_model` is a hub name
  std::vector<ExportedTensor> tensors;
  std::vector<FileRecord> files;
  Json settings;           // the settings that a resume starts from; null if there are none
  bool automatic = false;  // deleted once a later checkpoint or the export is complete

  bool needs_base() const { return std::ranges::any_of(tensors, &ExportedTensor::frozen); }
};

Json file_record_to_json(const FileRecord& record);

// `files` stands in for `manifest.files`, since the ranks send theirs as JSON.
std::string encode_manifest(const Manifest& manifest, const Json& files);

// Throws DamagedCheckpoint, or InputError for a newer format version.
Manifest decode_manifest(std::string_view text, const Path& file);

}  // namespace zerotrain
