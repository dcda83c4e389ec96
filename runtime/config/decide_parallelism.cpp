// Tensor, sequence and expert parallelism, from DeepSpeed's keys.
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

// `size` must divide the `ranks / outer_size` groups of ranks that the outer axis leaves.
void check_divides(const AnySetting& setting, int size, int ranks, int outer_size) {
  const int groups = ranks / outer_size;
  if (groups % size == 0) return;
  setting.reject(formatted(
      "it must divide the number of {}, which is {}. The sizes that work are {}; or try --nproc {}",
      outer_size > 1 ? "tensor-parallel groups" : "ranks", groups, join(group_sizes(groups)),
      round_up(ranks, int64_t{size} * outer_size)));
}

}  // namespace

Parallelism decide_parallelism(RunConfig& config, const Architecture& model, int rank, int ranks,
                               Log& log) {
  const Grid grid = config.grid();
  check_divides(config.tensor_size, grid.tensor, ranks, 1);
  check_divides(config.sequence_size, grid.sequence, ranks, grid.tensor);
  check_divides(config.expert_size, grid.experts, ranks, grid.tensor);
  if (grid.experts > 1 && !model.expert_tensors())
    config.expert_parallel.reject("this model has no experts. Remove the section expert_parallel");
  if (grid.experts != *config.expert_size)
    log.note("expert_parallel.autoep_size has no effect without expert_parallel.enabled");
  const MeshPosition position = MeshPosition::of(rank, ranks, grid);
  if (!config.tensor_parallel.given() && grid.tensor == 1) return {position};
  config.tensor_size.decide();
  return {position,
          {.grain = config.grain.decide(*config.inner_grain),
           .rules = decide_rules(config.layer_specs, model.model_type),
           .partition_unmatched = *config.use_default_specs}};
}

}  // namespace zerotrain
