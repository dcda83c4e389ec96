#pragma once

#include "data/dataset.h"

namespace zerotrain {

// Packs whole sequences into samples of up to `length` tokens, by best-fit decreasing: of the
// buffered sequences, the longest goes first, into the fullest sample in which it fits. A sequence
// that is longer than `length` is a sample by itself.
class Packer {
 public:
  Packer(DatasetWriter& writer, int64_t length) : writer_(writer), length_(length) {}

  // Copies the sequence's tokens and labels.
  void add(Sequence sequence);
  void flush();

 private:
  DatasetWriter& writer_;
  int64_t length_;
  std::vector<std::pair<std::vector<int32_t>, std::vector<int32_t>>> waiting_;  // tokens and labels
  int64_t waiting_tokens_ = 0;
};

}  // namespace zerotrain
