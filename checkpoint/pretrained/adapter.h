// LoRA adapters, in PEFT's folder format.
#pragma once

#include "checkpoint/export/export.h"
#include "models/language_model.h"

namespace zerotrain {

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";
// zerotrain's own record of the base. It is a separate file, since PEFT warns of any key in its
// config that it does not know.
constexpr const char* kAdapterBase = "adapter_base.json";

constexpr int64_t kMostNewTokens = int64_t{1} << 20;

// The name by which a model can be found again, from any working folder.
struct BaseName {
  std::string name;      // a folder or a hub name; may be empty
  std::string revision;  // the revision of a hub name; may be empty
};

// The weights that an adapter was trained on. Other trainers' adapters do not record them.
struct TrainedOn {
  std::string fingerprint;  // may be empty
  bool nf4 = false;
};

struct Adapter {
  LoraOptions options;  // with every adapted module as a target
  TensorStore store;    // under the model's own names
  TrainedOn trained_on;
  // The base's embedding and head, which PEFT saves whole if they were resized. They are frozen.
  std::vector<StoredSlice> tables;
  bool loses_dropout = false;  // the config asks for dropout, which adapters of experts cannot have
};

BaseName base_of_adapter(const Path& config_file);

// `tensors` are under PEFT's names or the model's own. Throws InputError for a kind of adapter that
// we do not implement, or one that is not for this model.
Adapter read_adapter(const Path& config_file, std::vector<StoredSlice> tensors,
                     Architecture architecture);

// The smallest vocabulary that holds the adapter's token rows, embedding and head.
int64_t vocabulary_of_adapter(const Path& config_file, const std::vector<StoredSlice>& tensors,
                              const Architecture& architecture);

// Whether an adapter's tensors show that PEFT saved modules_to_save after a resize of the
// vocabulary.
bool was_resized(const std::vector<StoredSlice>& tensors);

// Reads only the trainable_token_indices of an adapter's config.
TokenRowIds read_token_rows(const Path& config_file, const Architecture& architecture);

// Whether the adapter unties a tied model, as saving its embedding or its head does in PEFT.
bool unties(const LoraOptions& options, const Architecture& architecture);

// Adds the adapter's tensors among `tensors`, and its config, to the description of its base.
void describe_adapter(ModelDescription& model, const std::vector<TensorSpec>& tensors,
                      const LoraOptions& options, const Architecture& architecture,
                      const BaseName& base, const TrainedOn& trained_on);

// Turns the description that `describe_adapter` made into that of the PEFT folder, without the
// base.
ModelDescription adapter_alone(ModelDescription model);

}  // namespace zerotrain
