// Which weights tensor parallelism partitions, and which part each rank gets. A plan belongs to one
// model.
#pragma once

#include <string>
#include <vector>

#include "comm/mesh.h"
#include "core/regex.h"
#include "zerotrain/parameter.h"

namespace zerotrain {

// A column-parallel linear module divides its outputs among the ranks, and a row-parallel one its
// inputs. kNone means replicated.
enum class PartitionType : uint8_t { kNone, kColumn, kRow };

struct PartitionRule {
  std::string pattern;  // matched from the start of a weight's full name
  PartitionType partition_type = PartitionType::kColumn;
};

struct PartitionRules {
  int64_t grain = 64;  // a rank's part of an MLP or vocabulary is a multiple of it, if possible
  std::vector<PartitionRule> rules;  // the first that matches decides
  bool partition_unmatched = true;   // otherwise a weight that no rule matches is replicated
};

struct LocalHeads {
  Range query;
  Range key_value;
  Replication key_value_replication;  // with fewer KV heads than ranks, ranks share a head
};

class TensorParallelPlan {
 public:
  // A weight and the one partition type that its block can compute. A tied weight has several
  // names.
  struct Weight {
    std::vector<std::string> names;
    PartitionType partition_type = PartitionType::kNone;
  };

  TensorParallelPlan(MeshView ranks, PartitionRules options);

  // Whether these weights, which work together, are tensor-parallel. Throws InputError unless the
  // rules partition all of them, each by its own type, or none of them. Call it for replicated
  // weights too, so that the rules are checked against them.
  bool partitions(const std::vector<Weight>& weights);

  // This rank's range of a dimension of size `total`. `what` names the dimension in an error.
  Range local_range(int64_t total, std::string_view what) const;
  Range even_local_range(int64_t total, std::string_view what) const;  // ignores the grain
  LocalHeads local_heads(int64_t heads, int64_t kv_heads) const;

  // The Replication of a parameter that every rank holds in full.
  Replication replicated() const;

  // Call once the model is built. Throws InputError for a rule that matched no weight.
  void check_every_rule_matched() const;

 private:
  struct Rule : PartitionRule {
    Regex regex;
    bool matched = false;
  };

  PartitionType decide(const Weight& weight);

  MeshView ranks_;
  PartitionRules options_;
  std::vector<Rule> rules_;
  std::string example_name_;
};

}  // namespace zerotrain
