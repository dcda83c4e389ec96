#pragma once

#include <string>
#include <vector>

#include "models/token_batch.h"

namespace zerotrain {

// Tokenised samples, in the order of their files.
class Dataset {
 public:
  // `sample` is copied.
  void add(Sequence sample);

  int64_t size() const { return std::ssize(ends_); }
  int64_t token_count() const { return std::ssize(tokens_); }
  int64_t target_count() const { return target_count_; }

  // The most tokens that this many samples have together.
  int64_t most_tokens_in(int64_t samples) const;

  // Valid until the next `add`.
  Sequence operator[](int64_t index) const;

  // Equal for equal samples in the same order, whatever files they came from.
  std::string fingerprint() const;

 private:
  std::vector<int32_t> tokens_;
  std::vector<int32_t> labels_;
  std::vector<int64_t> ends_;
  int64_t target_count_ = 0;
};

}  // namespace zerotrain
