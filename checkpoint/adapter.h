// LoRA adapters, in PEFT's folder format.
#pragma once

#include "checkpoint/export.h"
#include "models/language_model.h"

namespace zerotrain {

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";

struct Adapter {
  LoraOptions options;  // with every adapted module as a target
  TensorStore store;    // under the model's own names
  std::string base;     // a folder or a hub name; may be empty
};

// `tensors` are under PEFT's names or the model's own. Throws InputError for a kind of adapter that
// we do not implement.
Adapter read_adapter(const Path& config_file, std::vector<StoredSlice> tensors);

// Throws InputError unless the adapter's tensors are those that it gives this model.
void check_adapter_fits(const Adapter& adapter, const Architecture& architecture,
                        const Path& origin);

// Adds the adapter's tensors among `tensors`, and its config, to the description of its base.
void describe_adapter(ModelDescription& model, const std::vector<TensorSpec>& tensors,
                      const LoraOptions& options, const Architecture& architecture,
                      const std::string& base);

// From such a description of both, the PEFT folder.
ModelDescription adapter_alone(ModelDescription model);

// The base's weights with the adapter's product added, for slices of whole tensors.
SliceSource merged_weights(const TensorStore& base, const Adapter& adapter, WeightLayout layout);

}  // namespace zerotrain
