// Which weights tensor parallelism splits, and which part each rank gets. A plan belongs to one
// model.
#pragma once

#include <string>
#include <vector>

#include "core/regex.h"
#include "zerotrain/parameter.h"

namespace zerotrain {

// In torch.nn.Linear's terms: a column split divides the outputs, a row split the inputs.
enum class Split : uint8_t { kNone, kColumn, kRow };

struct PartitionRule {
  std::string pattern;  // matched from the start of a weight's full name
  Split split = Split::kColumn;
};

struct TensorParallelism {
  int rank = 0;
  int size = 1;
  int64_t grain = 1;  // MLP and vocabulary parts are multiples of it, where there are enough
  std::vector<PartitionRule> rules;  // the first that matches decides
  bool split_unmatched = true;       // otherwise a weight that no rule matches is replicated
};

struct HeadShare {
  Range query;
  Range key_value;
  Replication key_value_replication;  // with fewer such heads than ranks, some ranks share one
};

class TensorParallelPlan {
 public:
  // A weight and the one split that its block can compute. A tied weight has several names.
  struct Weight {
    std::vector<std::string> names;
    Split split = Split::kNone;
  };

  explicit TensorParallelPlan(TensorParallelism options);

  // Whether these weights, which work together, are split. Throws InputError if the rules ask for
  // anything but all of them in their own way, or none.
  bool splits(const std::vector<Weight>& weights);

  // This rank's part of `total` features.
  Range share(int64_t total, std::string_view what) const;
  Range share_evenly(int64_t total, std::string_view what) const;  // whatever the grain
  HeadShare share_heads(int64_t heads, int64_t kv_heads) const;

  // For a parameter that every rank holds whole.
  Replication replicated() const;

  // Call once the model is built.
  void check_every_rule_matched() const;

 private:
  struct Rule : PartitionRule {
    Regex regex;
    bool matched = false;
  };

  Split decide(const Weight& weight);

  TensorParallelism options_;
  std::vector<Rule> rules_;
  std::string example_name_;
};

}  // namespace zerotrain
