// Whatever a user may name as a model: a Hugging Face folder, a PEFT adapter or a checkpoint. The
// last two may hold only what was trained, and name the base that has the rest.
#pragma once

#include "checkpoint/adapter.h"
#include "checkpoint/pretrained.h"

namespace zerotrain {

struct StoredModel {
  std::string base_name;  // by which `weights` can be found again, from any working folder
  Path folder;            // holds config.json and the tokenizer
  Architecture architecture;
  std::optional<PretrainedWeights> weights;  // none from scratch
  std::optional<Adapter> adapter;
};

struct ModelLookup {
  std::function<Path(const std::string& folder_or_name)> locate;
  std::optional<std::string> base;  // in place of the one that is named
  // Of the work of checking a checkpoint, which the ranks of a job divide.
  int part = 0;
  int parts = 1;
  std::function<void()> progress = [] {};
};

// A model's folder is replaced as a whole, so this throws InputError if it holds anything but a
// model's own files, or any without `overwrite`. Returns its absolute name.
Path checked_model_folder(const Path& folder, bool overwrite);

// Reads headers, and checks that all fits together. Throws InputError.
StoredModel open_stored_model(const std::string& folder_or_name, const ModelLookup& lookup,
                              Log& log);

}  // namespace zerotrain
