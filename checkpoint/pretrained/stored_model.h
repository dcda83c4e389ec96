// Whatever a user may name as a model: a Hugging Face folder, a PEFT adapter or a checkpoint. The
// last two may hold only what was trained, and name the base that has the rest.
#pragma once

#include "checkpoint/pretrained/adapter.h"
#include "checkpoint/pretrained/weight_files.h"

namespace zerotrain {

struct StoredModel {
  BaseName base;  // of `weights`
  Path base_folder;
  CompanionFiles files;  // the adapter's, and for the rest the base's
  Architecture architecture;
  std::optional<PretrainedWeights> weights;  // none from scratch
  std::string base_fingerprint;              // of those, or empty
  std::optional<Adapter> adapter;
  bool untied = false;  // although the base's config.json says that the head is tied
  std::optional<std::string> trained_from;  // of a checkpoint: the fingerprint of its own base
  std::vector<Path> folders;                // all that it was read from
  bool grown = false;                // to another vocabulary than that of the base's config.json
  Range new_ids;                     // of the tokens that this run adds
  std::optional<DType> computed_in;  // by the run that is to be resumed

  // The precision that the model is known to work in: the finer of its weights' and its config's,
  // or a coarser one that it has been trained in since.
  DType dtype() const;
  // Gives the head weights of its own, which start as the embedding's.
  void untie();
  // Without the adapter's own tensors.
  ModelDescription describe() const;
  // What the files hold of a slice: the adapter's, or else the base's. Trainable token rows start
  // as the base's. Returns false if they hold none of it.
  bool read(const Slice& slice, const TokenRowIds& token_rows, DType dtype, void* target) const;
};

struct ModelLookup {
  std::function<Path(const BaseName&)> locate;
  std::optional<std::string> base;  // in place of the one that is named
  std::string revision;             // and of its revision
  // Of the work of checking a checkpoint, which the ranks of a job divide.
  int part = 0;
  int parts = 1;
  std::function<void()> progress = [] {};
  bool weights = true;  // otherwise those of the base are not opened
  // The run that is to be resumed tied the head, and a different one in the files does not count.
  bool keep_tied = false;
  // An adapter must have been trained on `base`. Otherwise the user may mean to move it there.
  bool same_base = false;
};

// Reads headers, and checks that all fits together. Throws InputError.
StoredModel open_stored_model(const std::string& folder_or_name, const ModelLookup& lookup,
                              Log& log);

}  // namespace zerotrain
