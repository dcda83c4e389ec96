#include "checkpoint/pretrained/adapter.h"

#include <set>

#include "checkpoint/pretrained/adapter_experts.h"
#include "core/json.h"
#include "models/spec/model_config.h"

namespace zerotrain {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";
// transformers gives every head this name as it loads it.
constexpr std::string_view kLoadedHead = "lm_head";

// PEFT adapts a router's weight, as it does the experts', since neither is a linear module.
bool is_router(const std::string& module, const Architecture& architecture) {
  const std::optional<ExpertTensors> experts = architecture.expert_tensors();
  return experts && module.ends_with(formatted(".{}", experts->router));
}

// A kind of module goes by its short name if all of that kind are adapted. Full names are used
// where PEFT would also match the short name to a vision tower's or the experts' modules.
std::set<std::string> target_names(const std::set<std::string>& modules,
                                   const std::vector<TensorSpec>& tensors,
                                   const Architecture& architecture) {
  std::set<std::string> unadapted;
  if (architecture.expert_tensors())
    unadapted.insert(architecture.names.expert_modules.begin(),
                     architecture.names.expert_modules.end());
  for (const TensorSpec& tensor : tensors) {
    const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
    if (!modules.contains(module)) unadapted.insert(kind_of(module));
  }
  std::set<std::string> targets;
  for (const std::string& module : modules) {
    if (is_expert_tensor(module) || is_router(module, architecture)) continue;
    targets.insert(architecture.names.multimodal || unadapted.contains(kind_of(module))
                       ? module
                       : kind_of(module));
  }
  return targets;
}

// A multimodal checkpoint gets full names, since PEFT would also match a short name to a vision
// tower's modules.
std::set<std::string> saved_module_names(const LoraOptions& options,
                                         const std::vector<TensorSpec>& tensors,
                                         const Architecture& architecture) {
  if (!architecture.names.multimodal)
    return {options.saved_modules.begin(), options.saved_modules.end()};
  std::set<std::string> names;
  for (const TensorSpec& tensor : tensors) {
    if (const std::string* name = options.saved_module_of(tensor.name))
      names.insert(
          tensor.name.substr(0, ('.' + tensor.name).find('.' + *name + '.') + name->size()));
  }
  return names;
}

// PEFT wraps the experts' module once for each of its tensors that has an adapter, the first of
// them innermost. So the inner adapter's name has this prefix, but only if there are two adapters.
constexpr std::string_view kInnerWrapping = "base_layer";

std::string sibling_of(const std::string& name, std::string_view kind) {
  return formatted("{}.{}", name.substr(0, name.rfind('.')), kind);
}

std::string peft_module_of(const std::string& projection, const std::set<std::string>& adapted) {
  return !projection.ends_with(kExpertsOutput) &&
                 adapted.contains(sibling_of(projection, kExpertsOutput))
             ? sibling_of(projection, kInnerWrapping)
             : projection.substr(0, projection.rfind('.'));
}

std::string own_module_of(const std::string& module, const ModelConfig& config,
                          const Architecture& architecture) {
  const std::string_view input = architecture.expert_tensors().value_or(ExpertTensors()).input;
  if (is_expert_tensor(module) && kind_of(module) == kInnerWrapping)
    return sibling_of(module, input);
  if (kind_of(module) != "experts") return module;
  const std::string output = formatted("{}.{}", module, kExpertsOutput);
  const bool is_output = std::ranges::any_of(
      config.value("target_parameters"),
      [&](const Json& target) { return ('.' + output).ends_with('.' + as_typed(target)); });
  return is_output ? output : sibling_of(output, input);
}

std::string renamed(const std::string& tensor, std::string_view module, std::string_view other) {
  return tensor.starts_with(formatted("{}.", module))
             ? formatted("{}{}", other, tensor.substr(module.size()))
             : tensor;
}

// A tensor's name within a multimodal checkpoint, or nothing if it is outside the language model.
// The adapter may have been made on the language model alone, or under transformers 4.
std::optional<std::string> name_within_multimodal(const std::string& tensor,
                                                  const ModuleNames& names) {
  if (tensor.starts_with(names.base) || tensor.starts_with(names.head + '.')) return tensor;
  for (const auto& [own, stored] : names.stored_as) {
    if (tensor.starts_with(stored)) return own + tensor.substr(stored.size());
  }
  const std::string inner = names.base + tensor.substr(tensor.find('.') + 1);
  if (inner.starts_with(names.layers) || inner.starts_with(names.embedding + '.') ||
      inner.starts_with(names.final_norm + '.'))
    return inner;
  return std::nullopt;
}

// An adapter adds nothing while its B matrix is zero, as a vision tower's stays in training on
// text.
void check_adds_nothing(const StoredSlice& stored) {
  const Slice& slice = stored.slice;
  if (slice.tensor.ends_with(kLoraDown)) return;
  if (slice.tensor.ends_with(kLoraUp) && !stored.foreign) {
    std::vector<float> values(slice.size());
    TensorStore({stored}).read(slice, DType::kFp32, values.data());
    if (std::ranges::count(values, 0.0F) == slice.size()) return;
  }
  throw InputError(
      "{} adapts {}, which is outside the language model, and zerotrain runs only that. Have PEFT "
      "merge the adapter first",
      stored.file->path().parent_path().string(), slice.tensor);
}

// After a resize, PEFT saves an embedding or a head of modules_to_save twice more.
bool is_duplicate_table(const std::string& tensor) {
  return is_ascii_match(tensor, R"(.*\.(original_module|modules_to_save)\.(weight|bias))");
}

std::vector<StoredSlice> under_own_names(std::vector<StoredSlice> tensors,
                                         const ModuleNames& names) {
  const auto& [own_part, saved_part] = names.saved_as;
  std::vector<StoredSlice> own;
  for (StoredSlice& stored : tensors) {
    std::string& name = stored.slice.tensor;
    if (name.starts_with(kPeftPrefix)) name.erase(0, kPeftPrefix.size());
    if (is_duplicate_table(name)) continue;
    name = renamed(name, kLoadedHead, names.head);
    if (const size_t at = name.find(saved_part); at != std::string::npos)
      name.replace(at, saved_part.size(), own_part);
    if (const auto inner = names.multimodal ? name_within_multimodal(name, names) : name) {
      name = *inner;
      own.push_back(std::move(stored));
    } else {
      check_adds_nothing(stored);
    }
  }
  return own;
}

ModelConfig adapter_config(const Path& file) {
  return {read_json_object(file), file.string() + ": "};
}

TrainedOn read_trained_on(const Path& file) {
  if (!exists(file)) return {};
  const ModelConfig record = adapter_config(file);
  const bool nf4 = record.word("quantization", "none") == "nf4";
  if (!nf4) record.require("quantization", "none");
  return {record.word("fingerprint", ""), nf4};
}

// The pattern that PEFT writes for the targets gate_proj and up_proj, where the experts have them
// in one tensor.
Json for_fused_experts(const Json& value) { return {{R"(.*\.gate_up_proj)", value}}; }

bool doubles_fused_rank(const ModelConfig& config) {
  return config.value("rank_pattern") == for_fused_experts(2 * config.size("r", 8)) &&
         config.value("alpha_pattern") == for_fused_experts(2 * config.number("lora_alpha", 8));
}

void refuse_other_kinds(const ModelConfig& config) {
  config.require("peft_type", "LORA");
  config.require("bias", "none");
  for (const char* key : {"use_dora", "lora_bias", "use_qalora"}) config.require(key, false);
  for (const std::string key :
       {"rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens"}) {
    if (key.ends_with("_pattern") && doubles_fused_rank(config)) continue;
    if (!config.value(key).empty()) config.require(key, nullptr);
  }
  const Json& start = config.value("init_lora_weights");
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal")
    config.reject("init_lora_weights",
                  "that method changes the base too. Have PEFT convert it to plain LoRA");
}

// PEFT lists names that the model lacks too, such as "classifier".
std::vector<std::string> read_saved_modules(const ModelConfig& config,
                                            const std::vector<StoredSlice>& tensors,
                                            const std::string& head) {
  LoraOptions listed;
  for (const Json& name : config.value("modules_to_save")) {
    if (!name.is_string()) config.reject("modules_to_save", "it must be a list of names");
    listed.saved_modules.push_back(name == kLoadedHead ? head : name.get<std::string>());
  }
  std::set<std::string> used;
  for (const StoredSlice& tensor : tensors) {
    if (const std::string* name = listed.saved_module_of(tensor.slice.tensor)) used.insert(*name);
  }
  return {used.begin(), used.end()};
}

// Before release 0.19, PEFT mistook the experts' outputs for their inputs.
void refuse_transposed_experts(const ModelConfig& config, const Architecture& architecture) {
  const std::optional<ExpertTensors> experts = architecture.expert_tensors();
  if (!experts || experts->layout != WeightLayout::kOutIn ||
      config.value("target_parameters").empty() ||
      !is_ascii_match(config.word("peft_version", ""), R"(0\.18\..*)"))
    return;
  config.reject("peft_version",
                "before 0.19, PEFT laid out the experts' adapters the other way round. Merge the "
                "adapter with the PEFT that wrote it");
}

// Takes the embedding and the head out of `tensors`, unless they are among the modules that train.
std::vector<StoredSlice> take_tables(std::vector<StoredSlice>& tensors, const LoraOptions& options,
                                     const ModuleNames& names) {
  std::vector<StoredSlice> tables;
  std::erase_if(tensors, [&](const StoredSlice& stored) {
    for (const std::string& module : {names.embedding, names.head}) {
      const std::string& name = stored.slice.tensor;
      if (!name.starts_with(module) || stored.foreign || stored.slice.shape.empty() ||
          options.saved_module_of(name) != nullptr ||
          !is_ascii_match(name.substr(module.size()),
                          R"((\.token_adapter\.base_layer)?\.(weight|bias))"))
        continue;
      tables.push_back(stored);
      tables.back().slice.tensor = formatted("{}.{}", module, kind_of(name));
      return true;
    }
    return false;
  });
  return tables;
}

void check_fits(const Adapter& adapter, const std::vector<StoredSlice>& stored,
                Architecture architecture, const Path& origin) {
  if (unties(adapter.options, architecture)) architecture.tied_head = false;
  std::set<std::string> needed;
  for (const TensorSpec& tensor :
       tensors_of(build_language_model(architecture, {}, {.lora = adapter.options}))) {
    if (!tensor.trainable) continue;
    needed.insert(tensor.name);
    const StoredSlice* found = adapter.store.find(tensor.name);
    if (found != nullptr && !found->foreign && found->slice.shape == tensor.shape) continue;
    throw InputError(
        "{} does not fit this model, which needs {} of shape {}. Check that the adapter is for it",
        origin.string(), tensor.name, describe(tensor.shape));
  }
  for (const StoredSlice& tensor : stored) {
    if (needed.contains(tensor.slice.tensor)) continue;
    throw InputError(
        "{} holds {}, and zerotrain implements only adapters of the layers' linear modules and "
        "experts, modules_to_save and trainable_token_indices",
        tensor.file->path().string(), tensor.slice.tensor);
  }
}

// PEFT ties the head's rows to the embedding's by itself, where the model is tied.
Json token_indices(const TokenRowIds& rows, const Architecture& architecture) {
  if (architecture.tied_head) return rows.begin()->second;
  Json indices;
  for (const auto& [module, ids] : rows)
    indices[module == architecture.names.head ? std::string(kLoadedHead) : kind_of(module)] = ids;
  return indices;
}

}  // namespace

BaseName base_of_adapter(const Path& config_file) {
  const ModelConfig config = adapter_config(config_file);
  return {config.word("base_model_name_or_path", ""), config.word("revision", "")};
}

TokenRowIds read_token_rows(const Path& config_file, const Architecture& architecture) {
  constexpr const char* kKey = "trainable_token_indices";
  const ModelConfig config = adapter_config(config_file);
  const ModuleNames& names = architecture.names;
  const Json& given = config.value(kKey);
  const Json by_module = given.is_object() ? given : Json{{names.embedding, given}};
  TokenRowIds rows;
  for (const auto& [name, list] : by_module.items()) {
    const bool is_head = names.head.ends_with(name) || kLoadedHead.ends_with(name);
    if (!is_head && !names.embedding.ends_with(name))
      config.reject(kKey, "zerotrain implements it for the embedding and the head");
    std::set<int64_t> seen;
    for (const Json& id : list) {
      if (!id.is_number_integer() || id < 0 || id >= architecture.vocabulary ||
          !seen.insert(id.get<int64_t>()).second)
        config.reject(kKey,
                      formatted("it must list different ids below {}", architecture.vocabulary));
      rows[is_head ? names.head : names.embedding].push_back(id);
    }
  }
  return rows;
}

int64_t vocabulary_of_adapter(const Path& config_file, const std::vector<StoredSlice>& tensors,
                              const Architecture& architecture) {
  int64_t vocabulary = 0;
  const Json ids = adapter_config(config_file).value("trainable_token_indices").flatten();
  for (const Json& id : ids) {
    if (id.is_number_integer() && id < architecture.vocabulary + kMostNewTokens)
      vocabulary = std::max(vocabulary, id.get<int64_t>() + 1);
  }
  for (const StoredSlice& stored : tensors) {
    for (const std::string_view module :
         {std::string_view(architecture.names.embedding), {architecture.names.head}, kLoadedHead}) {
      if (stored.slice.shape.size() == 2 &&
          stored.slice.tensor.ends_with(formatted("{}.weight", module)))
        vocabulary = std::max(vocabulary, stored.slice.shape[0]);
    }
  }
  return vocabulary;
}

bool was_resized(const std::vector<StoredSlice>& tensors) {
  return std::ranges::any_of(
      tensors, [](const StoredSlice& stored) { return is_duplicate_table(stored.slice.tensor); });
}

bool unties(const LoraOptions& options, const Architecture& architecture) {
  const ModuleNames& names = architecture.names;
  const bool has_only_the_heads_rows =
      options.token_rows.contains(names.head) && !options.token_rows.contains(names.embedding);
  return architecture.tied_head &&
         (has_only_the_heads_rows || options.saved_module_of(names.embedding + '.') != nullptr ||
          options.saved_module_of(names.head + '.') != nullptr);
}

Adapter read_adapter(const Path& config_file, std::vector<StoredSlice> tensors,
                     Architecture architecture) {
  const ModelConfig config = adapter_config(config_file);
  refuse_other_kinds(config);
  refuse_transposed_experts(config, architecture);
  tensors = under_own_names(std::move(tensors), architecture.names);
  const bool has_doubled = fuse_adapters_of_experts(tensors, config.size("r", 8), architecture);
  if (has_doubled) config.require("use_rslora", false);
  std::set<std::string> modules;
  for (StoredSlice& stored : tensors) {
    std::string& name = stored.slice.tensor;
    if (const std::optional<std::string> module = adapted_module(name))
      name = renamed(name, *module,
                     *modules.insert(own_module_of(*module, config, architecture)).first);
  }
  LoraOptions options{.rank = config.size("r", 8),
                      .alpha = config.number("lora_alpha", 8),
                      .targets = {modules.begin(), modules.end()},
                      .rank_stabilized = config.flag("use_rslora", false),
                      .dropout = config.dropout("lora_dropout"),
                      .saved_modules = read_saved_modules(config, tensors, architecture.names.head),
                      .doubles_fused_rank = has_doubled || doubles_fused_rank(config)};
  // Adapters of experts have no dropout, and all of an adapter's modules share one dropout rate.
  const bool loses_dropout =
      std::ranges::any_of(modules, is_expert_tensor) && std::exchange(options.dropout, 0) > 0;
  const std::vector<StoredSlice> tables = take_tables(tensors, options, architecture.names);
  if (!tables.empty()) architecture.vocabulary = tables[0].slice.shape[0];
  options.token_rows = read_token_rows(config_file, architecture);
  // When PEFT saves the embedding and the head, it also saves a tied head's copy of the token rows.
  if (architecture.tied_head && !unties(options, architecture) && !options.token_rows.empty()) {
    std::erase_if(tensors, [&](const StoredSlice& stored) {
      return module_of_token_rows(stored.slice.tensor) == architecture.names.head;
    });
  }
  Adapter adapter{options, TensorStore(tensors),
                  read_trained_on(config_file.parent_path() / kAdapterBase), tables, loses_dropout};
  if (unties(adapter.options, architecture)) config.require("ensure_weight_tying", false);
  check_fits(adapter, tensors, architecture, config_file.parent_path());
  return adapter;
}

void describe_adapter(ModelDescription& model, const std::vector<TensorSpec>& tensors,
                      const LoraOptions& options, const Architecture& architecture,
                      const BaseName& base, const TrainedOn& trained_on) {
  for (ExportedTensor& tensor : model.tensors) tensor.frozen = true;
  const std::string& head = architecture.names.head;
  std::set<std::string> modules;
  for (const TensorSpec& tensor : tensors) {
    if (const auto module = adapted_module(tensor.name)) modules.insert(*module);
  }
  TokenRowIds rows;
  for (const TensorSpec& tensor : tensors) {
    if (!tensor.trainable) continue;
    if (const auto table = module_of_token_rows(tensor.name))
      rows[*table] = options.token_rows.at(*table);
    std::erase_if(model.tensors,
                  [&](const ExportedTensor& old) { return old.name == tensor.name; });
    std::string name = renamed(tensor.name, head, kLoadedHead);
    if (const auto module = adapted_module(name); module && is_expert_tensor(*module))
      name = renamed(name, *module, peft_module_of(*module, modules));
    model.tensors.push_back({tensor.name, tensor.shape, formatted("{}{}", kPeftPrefix, name)});
  }
  const auto integer_alpha = static_cast<int64_t>(options.alpha);  // some readers need an integer
  Json config = {
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", base.name},
      {"r", options.rank},
      {"lora_alpha", static_cast<double>(integer_alpha) == options.alpha ? Json(integer_alpha)
                                                                         : Json(options.alpha)},
      {"lora_dropout", options.dropout},
      {"use_rslora", options.rank_stabilized},
      {"target_modules", target_names(modules, tensors, architecture)},
      {"fan_in_fan_out", architecture.weight_layout == WeightLayout::kInOut},
      {"bias", "none"},
      {"inference_mode", true}};
  for (const std::string& module : modules) {
    if (is_expert_tensor(module)) config["target_parameters"].push_back(module);
    if (is_router(module, architecture)) config["target_parameters"].push_back(module + ".weight");
  }
  for (const std::string& name : saved_module_names(options, tensors, architecture))
    config["modules_to_save"].push_back(name == head ? kLoadedHead : name);
  if (options.doubles_fused_rank) {
    config["rank_pattern"] = for_fused_experts(2 * options.rank);
    config["alpha_pattern"] = for_fused_experts(2 * options.alpha);
  }
  if (!base.revision.empty()) config["revision"] = base.revision;
  if (!rows.empty()) config["trainable_token_indices"] = token_indices(rows, architecture);
  model.files[kAdapterConfig] = config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  model.files[kAdapterBase] = indented({{"fingerprint", trained_on.fingerprint},
                                        {"quantization", trained_on.nf4 ? "nf4" : "none"}}) +
                              "\n";
}

// The folder gets no config.json, since transformers would then look for the base's weights in it.
ModelDescription adapter_alone(ModelDescription model) {
  std::erase_if(model.tensors, [](const ExportedTensor& tensor) { return tensor.frozen; });
  model.pass_through.clear();
  // For a causal task, PEFT's auto classes would load only the language model of a multimodal
  // checkpoint, under other names.
  if (model.files.contains(kAdapterConfig) &&
      parse_json(model.files.at(kModelConfig), {kModelConfig}).contains(kTextConfig)) {
    Json config = Json::parse(model.files[kAdapterConfig]);
    config["task_type"] = nullptr;
    config["auto_mapping"] = {{"base_model_class", "AutoModelForImageTextToText"},
                              {"parent_library", "transformers"}};
    model.files[kAdapterConfig] = config.dump(2) + "\n";
  }
  model.files.erase(kModelConfig);
  model.single_file = kAdapterWeights;
  return model;
}

}  // namespace zerotrain
