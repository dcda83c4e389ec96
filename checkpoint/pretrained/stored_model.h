// Whatever a user may name as a model: a Hugging Face folder, a PEFT adapter or a checkpoint. The
// last two may hold only what was trained, and name the base that has the rest.
#pragma once

#include "checkpoint/pretrained/adapter.h"
#include "checkpoint/pretrained/weight_files.h"

namespace zerotrain {

struct StoredModel {
  BaseName base;  // the model that `weights` come from
  Path base_folder;
  CompanionFiles files;  // the adapter's files, and the base's where it has none
  Architecture architecture;
  std::optional<PretrainedWeights> weights;  // none when training from scratch
  std::string base_fingerprint;              // the fingerprint of `weights`, or empty
  std::optional<Adapter> adapter;
  bool untied = false;  // the head is untied, although the base's config.json ties it
  std::optional<std::string> trained_from;  // for a checkpoint, the fingerprint of its own base
  std::vector<Path> folders;                // every folder that the model was read from
  bool grown = false;                       // the vocabulary differs from the base's config.json
  Range new_ids;                            // the ids of the tokens that this run adds
  std::optional<DType> computed_in;         // the compute type of the run that is to be resumed

  // The precision that the model is known to work in: the finer of its weights' and its config's,
  // or a coarser one that it has been trained in since.
  DType dtype() const;
  // Finds the architecture's tensors among those stored at `origin`. Throws InputError.
  void take_weights(std::vector<StoredSlice> stored, const Path& origin, Log& log);
  // Gives the head weights of its own, which start as the embedding's.
  void untie();
  // Describes the model without the adapter's own tensors.
  ModelDescription describe() const;
  // Reads a slice from the adapter, or else from the base. Trainable token rows start as the base's
  // rows. Returns false if the files do not have the tensor.
  bool read(const Slice& slice, const TokenRowIds& token_rows, DType dtype, void* target) const;
};

struct ModelLookup {
  std::function<Path(const BaseName&)> locate;
  std::optional<std::string> base;  // overrides the base that an adapter or checkpoint names
  std::string revision;             // overrides the base's revision
  // The ranks of a job divide the work of verifying a checkpoint; this rank does part `part` of
  // `parts`.
  int part = 0;
  int parts = 1;
  std::function<void()> progress = [] {};
  bool weights = true;  // otherwise the base's weights are not opened
  // Keeps the head tied even if the files have a distinct one, since the run that is to be resumed
  // tied it.
  bool keep_tied = false;
  // Requires that an adapter was trained on `base`. If this is false, the user may mean to move the
  // adapter to another base.
  bool same_base = false;
};

// Reads the files' headers, and checks that they fit together. Throws InputError.
StoredModel open_stored_model(const std::string& folder_or_name, const ModelLookup& lookup,
                              Log& log);

}  // namespace zerotrain
