// The "tensor_parallel" section, in DeepSpeed's form.
#include "runtime/config/decide.h"

namespace zerotrain {
namespace {

using Structure = RunConfig::Structure;

bool applies_to(const Structure& spec, const std::string& model_type) {
  const std::vector<std::string> types = *spec.part<RunConfig::Texts>("model_types");
  return types.empty() || std::ranges::count(types, model_type, lowercase) > 0;
}

// A block knows how its fused weights divide, and what to all-gather and all-reduce. So a spec's
// `shape`, `partition_dim`, `gather_output` and `grad_allreduce` are accepted and ignored.
void check_spec_keys(const Structure& spec) {
  const std::vector<std::string> known = {"patterns",      "partition_type", "model_types",
                                          "shape",         "partition_dim",  "gather_output",
                                          "grad_allreduce"};
  const Json entries = spec.value_or(nullptr);
  if (!entries.is_object()) spec.reject("it must be an object with patterns and a partition_type");
  for (const auto& [name, value] : entries.items()) {
    if (std::ranges::count(known, name) == 0)
      spec.part<Structure>(name).reject("a layer spec's keys are " + alternatives(known));
  }
}

std::vector<PartitionRule> decide_rules(Structure& specs, const std::string& model_type) {
  if (!specs.given()) return {};
  Json decided = *specs;
  if (!decided.is_array()) specs.reject("it must be a list");
  std::vector<PartitionRule> rules;
  for (size_t i = 0; i < decided.size(); ++i) {
    const auto spec = specs.part<Structure>(std::to_string(i));
    check_spec_keys(spec);
    const std::vector<std::string> partition_types = {"skip", "column", "row"};
    const PartitionType partition = *spec.part<RunConfig::Choice<PartitionType>>(
        "partition_type", {.fallback = "column", .choices = partition_types});
    decided[i]["partition_type"] = partition_types.at(static_cast<size_t>(partition));
    const auto patterns = spec.part<RunConfig::Texts>("patterns");
    if ((*patterns).empty()) patterns.reject("it must list at least one regular expression");
    if (!applies_to(spec, model_type)) continue;
    for (const std::string& pattern : *patterns) rules.push_back({pattern, partition});
  }
  specs.set(decided);
  return rules;
}

}  // namespace

TensorParallelism decide_parallelism(RunConfig& config, const std::string& model_type, int rank,
                                     int ranks) {
  if (!config.tensor_parallel.given()) return {};
  const int64_t size = std::max<int64_t>(config.tensor_size.decide(), 1);
  if (ranks % size != 0) {
    config.tensor_size.reject(
        formatted("it must divide the number of ranks, which is {}. Try --nproc {}", ranks,
                  round_up(ranks, size)));
  }
  return {.rank = MeshPosition::of(rank, ranks, static_cast<int>(size)).tensor.rank,
          .size = static_cast<int>(size),
          .grain = config.grain.decide(*config.inner_grain),
          .rules = decide_rules(config.layer_specs, model_type),
          .partition_unmatched = *config.use_default_specs};
}

}  // namespace zerotrain
