// Reading the weights of a Hugging Face folder.
#pragma once

#include <array>

#include "checkpoint/export/export.h"
#include "models/language_model.h"
#include "zerotrain/observer.h"

namespace zerotrain {

constexpr const char* kSafetensorsFile = "model.safetensors";
constexpr const char* kSafetensorsIndex = "model.safetensors.index.json";

struct WeightsFormat {
  const char* file;
  const char* index;  // the index of the shards, where there are several
};

// In the order of preference.
inline constexpr auto kWeightsFormats = std::to_array<WeightsFormat>(
    {{kSafetensorsFile, kSafetensorsIndex}, {"pytorch_model.bin", "pytorch_model.bin.index.json"}});

// The files that an index lists. Throws InputError for one outside the index's folder.
std::vector<std::string> files_in_index(const Path& index_file);

bool has_stored_tensors(const Path& folder);

// Lists every tensor in one safetensors or .bin file, or in all of a folder's weight files. Only
// the headers are read.
std::vector<StoredSlice> list_tensors_in(const Path& file);
std::vector<StoredSlice> list_stored_tensors(const Path& folder);

struct PretrainedWeights {
  TensorStore store;                    // under the model's own names
  std::vector<ExportedTensor> tensors;  // as the files have them
  std::vector<PassThroughTensor> pass_through;
};

// Whether the files hold the embedding and a head that differs from it. As in transformers, the two
// are then not tied, whatever the config says.
bool has_distinct_head(const std::vector<StoredSlice>& stored, const Architecture& architecture);

// Finds each tensor that the model needs among those stored at `origin`. Throws InputError for one
// that is missing or has another shape, and notes those left over.
PretrainedWeights match_weights(std::vector<StoredSlice> stored,
                                const std::vector<TensorSpec>& needed,
                                const Architecture& architecture, const Path& origin, Log& log);

// Describes the tensor under the names that transformers' save_pretrained gives it.
ExportedTensor as_transformers_saves(const TensorSpec& tensor, const Architecture& architecture);

// Gives the experts the layout that they have in the files, where a family has two. `shape_of`
// gives an empty shape for a name that the files lack.
using ShapeByName = std::function<Shape(const std::string& name)>;
ShapeByName shapes_in(const std::vector<ExportedTensor>& tensors);
void follow_layout_of_experts(Architecture& architecture, const ShapeByName& shape_of);

// Fills Architecture::buffers. Those tensors pass through to checkpoints and exports unchanged.
void read_buffers(Architecture& architecture, const std::vector<PassThroughTensor>& tensors,
                  const Path& origin);
// The buffers of a model that is trained from scratch.
std::vector<PassThroughTensor> initial_buffers(const Architecture& architecture);

// Tells one model's weights from another's of the same shape, by a sample of each tensor.
std::string fingerprint_of(const PretrainedWeights& weights);

}  // namespace zerotrain
