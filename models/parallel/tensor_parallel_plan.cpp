#include "models/parallel/tensor_parallel_plan.h"

#include <array>

#include "core/error.h"
#include "models/parallel/head_shares.h"

namespace zerotrain {
namespace {

constexpr std::string_view kSection = "tensor_parallel.partition_config";

std::string_view name_of(PartitionType partition_type) {
  constexpr std::array kNames = {"skip", "column", "row"};
  return kNames.at(static_cast<size_t>(partition_type));
}

}  // namespace

TensorParallelPlan::TensorParallelPlan(MeshView ranks, PartitionRules options)
    : ranks_(ranks), options_(std::move(options)) {
  for (const PartitionRule& rule : options_.rules) {
    rules_.push_back({rule, Regex(rule.pattern, kSection)});
  }
}

PartitionType TensorParallelPlan::decide(const Weight& weight) {
  const Rule* first = nullptr;
  for (Rule& rule : rules_) {
    if (std::ranges::any_of(weight.names,
                            [&](const auto& name) { return rule.regex.matches_start_of(name); })) {
      rule.matched = true;
      if (first == nullptr) first = &rule;
    }
  }
  if (first == nullptr)
    return options_.partition_unmatched ? weight.partition_type : PartitionType::kNone;
  if (first->partition_type != PartitionType::kNone &&
      first->partition_type != weight.partition_type) {
    throw InputError(
        "{}: the pattern \"{}\" asks for a {} split of {}, which its block cannot compute; use {}",
        kSection, first->pattern, name_of(first->partition_type), weight.names.front(),
        weight.partition_type == PartitionType::kNone
            ? "skip"
            : formatted("{} or skip", name_of(weight.partition_type)));
  }
  return first->partition_type;
}

bool TensorParallelPlan::partitions(const std::vector<Weight>& weights) {
  if (example_name_.empty() && weights.size() > 1) example_name_ = weights.front().names.front();
  const Weight* partitioned = nullptr;
  const Weight* unpartitioned = nullptr;
  for (const Weight& weight : weights)
    (decide(weight) == PartitionType::kNone ? unpartitioned : partitioned) = &weight;
  if (partitioned != nullptr && unpartitioned != nullptr) {
    throw InputError(
        "{}: {} is split but {} is not, and their block needs both or neither; give the second a "
        "{} split",
        kSection, partitioned->names.front(), unpartitioned->names.front(),
        name_of(unpartitioned->partition_type));
  }
  return partitioned != nullptr && ranks_.size > 1;
}

Range TensorParallelPlan::even_local_range(int64_t total, std::string_view what) const {
  if (total < ranks_.size) {
    throw InputError(
        "tensor_parallel.autotp_size is {}, but the model's {} is only {}; use at most that",
        ranks_.size, what, total);
  }
  return even_share(total, ranks_.size, ranks_.rank);
}

Range TensorParallelPlan::local_range(int64_t total, std::string_view what) const {
  const int64_t grain = total / options_.grain >= ranks_.size ? options_.grain : 1;
  Range part = even_local_range(total / grain, what).scaled(grain);
  if (ranks_.rank == ranks_.size - 1) part.end = total;
  return part;
}

LocalHeads TensorParallelPlan::local_heads(int64_t heads, int64_t kv_heads) const {
  if (heads < ranks_.size) {
    throw InputError("tensor_parallel.autotp_size is {}, but the model has only {}; use at most {}",
                     ranks_.size, counted(heads, "attention head"), heads);
  }
  const auto [query, key_value, set] = share_of_heads({heads, kv_heads}, ranks_.size, ranks_.rank);
  if (kv_heads >= ranks_.size) return {query, key_value};
  return {query,
          key_value,
          {.sets = static_cast<int>(kv_heads),
           .set = static_cast<int>(key_value.begin),
           .primary = ranks_.rank == set.begin,
           .partial_gradient = true}};
}

Replication TensorParallelPlan::replicated() const {
  return ranks_.size == 1 ? Replication{} : Replication{.sets = 1, .primary = ranks_.rank == 0};
}

void TensorParallelPlan::check_every_rule_matched() const {
  for (const Rule& rule : rules_) {
    if (!rule.matched) {
      throw InputError(
          "{}: the pattern \"{}\" matches no weight. Patterns are matched from the start of "
          "a full name, such as {}",
          kSection, rule.pattern, example_name_);
    }
  }
}

}  // namespace zerotrain
