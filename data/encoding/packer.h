#pragma once

#include "data/dataset.h"

namespace zerotrain {

// Fills samples of up to `length` tokens with whole sequences. Within a window on the data, the
// longest goes first, into the sample that it leaves the least room in. One that is longer
// than that is a sample by itself.
class Packer {
 public:
  Packer(DatasetWriter& writer, int64_t length) : writer_(writer), length_(length) {}

  // It is copied.
  void add(Sequence sequence);
  void flush();

 private:
  DatasetWriter& writer_;
  int64_t length_;
  std::vector<std::pair<std::vector<int32_t>, std::vector<int32_t>>> waiting_;  // tokens and labels
  int64_t waiting_tokens_ = 0;
};

}  // namespace zerotrain
