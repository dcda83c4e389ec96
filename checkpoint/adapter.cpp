#include "checkpoint/adapter.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include <set>

#include "core/json.h"
#include "kernels/linear.h"
#include "models/model_config.h"

namespace zerotrain {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";

std::string kind_of(const std::string& module) { return module.substr(module.rfind('.') + 1); }

// A kind of module goes by its short name if all of that kind are adapted.
std::set<std::string> target_names(const std::set<std::string>& modules,
                                   const Architecture& architecture) {
  std::map<std::string, int64_t> unadapted;
  const ModuleNames& names = architecture.names;
  for (const auto& some :
       {names.query_key_value, names.mlp_input, {names.attention_output, names.mlp_output}}) {
    for (const std::string& module : some) unadapted[kind_of(module)] += architecture.layers;
  }
  for (const std::string& module : modules) --unadapted[kind_of(module)];
  std::set<std::string> targets;
  for (const std::string& module : modules)
    targets.insert(unadapted[kind_of(module)] == 0 ? kind_of(module) : module);
  return targets;
}

at::Tensor read_matrix(const TensorStore& store, const std::string& name) {
  const Shape& shape = store.find(name)->slice.shape;
  at::Tensor matrix = at::empty(shape, at::kFloat);
  store.read(Slice::whole(name, shape), DType::kFp32, matrix.data_ptr());
  return matrix;
}

}  // namespace

Adapter read_adapter(const Path& config_file, std::vector<StoredSlice> tensors) {
  const ModelConfig config(read_json_object(config_file), config_file.string() + ": ");
  config.require("peft_type", "LORA");
  config.require("bias", "none");
  for (const char* key : {"use_dora", "lora_bias", "use_qalora"}) config.require(key, false);
  for (const char* key :
       {"rank_pattern", "alpha_pattern", "modules_to_save", "layer_replication",
        "trainable_token_indices", "alora_invocation_tokens", "target_parameters"}) {
    if (!config.value(key).empty()) config.require(key, nullptr);
  }

  const Json& start = config.value("init_lora_weights");
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal")
    config.reject("init_lora_weights",
                  "that method changes the base too. Have PEFT convert it to plain LoRA");

  std::set<std::string> modules;
  for (StoredSlice& stored : tensors) {
    std::string& name = stored.slice.tensor;
    if (name.starts_with(kPeftPrefix)) name.erase(0, kPeftPrefix.size());
    const std::optional<std::string> module = adapted_module(name);
    if (!module) {
      throw InputError(
          "{} holds {}, and zerotrain implements only adapters of the layers' linear modules",
          stored.file->path().string(), name);
    }
    modules.insert(*module);
  }
  return {{config.size("r", 8),
           config.number("lora_alpha", 8),
           {modules.begin(), modules.end()},
           config.flag("use_rslora", false)},
          TensorStore(std::move(tensors)),
          config.word("base_model_name_or_path", "")};
}

void check_adapter_fits(const Adapter& adapter, const Architecture& architecture,
                        const Path& origin) {
  for (const TensorSpec& tensor :
       tensors_of(build_language_model(architecture, {}, {.lora = adapter.options}))) {
    const StoredSlice* stored = adapter.store.find(tensor.name);
    if (!tensor.trainable || (stored != nullptr && stored->slice.shape == tensor.shape)) continue;
    throw InputError(
        "{} does not fit this model, which needs {} of shape {}. Check that the adapter is for it",
        origin.string(), tensor.name, describe(tensor.shape));
  }
}

void describe_adapter(ModelDescription& model, const std::vector<TensorSpec>& tensors,
                      const LoraOptions& options, const Architecture& architecture,
                      const std::string& base) {
  std::set<std::string> modules;
  for (const TensorSpec& tensor : tensors) {
    const std::optional<std::string> module = adapted_module(tensor.name);
    if (!module) continue;
    modules.insert(*module);
    model.tensors.push_back(
        {tensor.name, tensor.shape, formatted("{}{}", kPeftPrefix, tensor.name)});
  }
  const auto whole_alpha = static_cast<int64_t>(options.alpha);  // some readers take no other
  const Json config = {
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", base},
      {"r", options.rank},
      {"lora_alpha",
       static_cast<double>(whole_alpha) == options.alpha ? Json(whole_alpha) : Json(options.alpha)},
      {"lora_dropout", 0.0},
      {"use_rslora", options.rank_stabilized},
      {"target_modules", target_names(modules, architecture)},
      {"fan_in_fan_out", architecture.weight_layout == WeightLayout::kInOut},
      {"bias", "none"},
      {"inference_mode", true}};
  model.files[kAdapterConfig] = config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

// Beside a config.json, transformers would look for the base's weights in the same folder.
ModelDescription adapter_alone(ModelDescription model) {
  std::erase_if(model.tensors,
                [](const ExportedTensor& tensor) { return !adapted_module(tensor.name); });
  model.files.erase("config.json");
  model.single_file = kAdapterWeights;
  return model;
}

SliceSource merged_weights(const TensorStore& base, const Adapter& adapter, WeightLayout layout) {
  return [&base, &adapter, layout](const Slice& slice, DType dtype, void* target) {
    const std::string module = slice.tensor.substr(0, slice.tensor.rfind(".weight"));
    const std::string down_name = formatted("{}{}", module, kLoraDown);
    if (adapter.store.find(down_name) == nullptr) return base.read(slice, dtype, target);
    const at::Tensor down = read_matrix(adapter.store, down_name) * adapter.options.scale();
    const at::Tensor up = read_matrix(adapter.store, formatted("{}{}", module, kLoraUp));
    const auto [left, right] =
        layout == WeightLayout::kOutIn ? std::pair(up, down) : std::pair(down.t(), up.t());

    const int64_t width = slice.shape[1];
    const Range rows{slice.range.begin / width, ceil_div(slice.range.end, width)};
    const at::Tensor weight = at::empty({rows.size(), width}, at::kFloat);
    base.read(Slice::whole(slice.tensor, slice.shape).subslice(rows.scaled(width)), DType::kFp32,
              weight.data_ptr());
    add_product(weight, left.narrow(0, rows.begin, rows.size()), right);
    convert(weight.data_ptr<float>() + slice.range.begin % width, DType::kFp32, target, dtype,
            slice.size());
  };
}

}  // namespace zerotrain
