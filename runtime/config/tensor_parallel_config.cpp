// The "tensor_parallel" section, in DeepSpeed's form.
#include "runtime/config/engine_config.h"

namespace zerotrain {
namespace {

constexpr const char* kSize = "tensor_parallel.autotp_size";
constexpr const char* kSpecs = "tensor_parallel.partition_config.layer_specs";

bool applies_to(Config& config, const std::string& spec, const std::string& model_type) {
  const std::vector<std::string> types = config.texts(spec + ".model_types");
  return types.empty() || std::ranges::any_of(types, [&](const auto& type) {
           return lowercase(type) == model_type;
         });
}

// A block knows where its fused weights divide, and what to gather and sum. So a spec's `shape`,
// `partition_dim`, `gather_output` and `grad_allreduce` have nothing to add.
void check_spec_keys(const Config& config, const std::string& spec) {
  const std::vector<std::string> known = {"patterns",      "partition_type", "model_types",
                                          "shape",         "partition_dim",  "gather_output",
                                          "grad_allreduce"};
  if (!config.value(spec).is_object())
    config.reject(spec, "it must be an object with patterns and a partition_type");
  for (const auto& [name, value] : config.value(spec).items()) {
    if (std::ranges::count(known, name) == 0) {
      config.reject(formatted("{}.{}", spec, name),
                    "a layer spec's keys are " + alternatives(known));
    }
  }
}

std::vector<PartitionRule> read_rules(Config& config, const std::string& model_type) {
  if (!config.is_decided(kSpecs)) return {};
  if (!config.value(kSpecs).is_array()) config.reject(kSpecs, "it must be a list");
  std::vector<PartitionRule> rules;
  for (size_t i = 0; i < config.value(kSpecs).size(); ++i) {
    const std::string spec = formatted("{}.{}", kSpecs, i);
    check_spec_keys(config, spec);
    const std::string type =
        config.choice(spec + ".partition_type", "column", {"column", "row", "skip"});
    const std::vector<std::string> patterns = config.texts(spec + ".patterns");
    if (patterns.empty())
      config.reject(spec + ".patterns", "it must list at least one regular expression");
    if (!applies_to(config, spec, model_type)) continue;
    for (const std::string& pattern : patterns) {
      rules.push_back({pattern, type == "column" ? Split::kColumn
                                : type == "row"  ? Split::kRow
                                                 : Split::kNone});
    }
  }
  return rules;
}

}  // namespace

TensorParallelism read_tensor_parallelism(Config& config, const std::string& model_type, int rank,
                                          int ranks) {
  if (!config.is_decided("tensor_parallel")) return {};
  const int64_t size = std::max<int64_t>(config.integer(kSize, 1), 1);
  if (ranks % size != 0) {
    config.reject(
        kSize, formatted("it must divide the number of ranks, which is {}. Try --nproc {}", ranks,
                         round_up(ranks, size)));
  }
  const int64_t grain =
      config.optional_integer("tensor_parallel.tp.tp_grain_size", Bounds::at_least(1)).value_or(64);
  const std::string use_defaults = "tensor_parallel.partition_config.use_default_specs";
  return {
      .rank = GridPosition::of(rank, ranks, static_cast<int>(size)).tensor_rank,
      .size = static_cast<int>(size),
      .grain = config.integer("tensor_parallel.tp_grain_size", grain, Bounds::at_least(1)),
      .rules = read_rules(config, model_type),
      .split_unmatched = !config.is_decided(use_defaults) || config.boolean(use_defaults, true)};
}

}  // namespace zerotrain
