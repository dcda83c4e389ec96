#pragma once

#include <map>
#include <memory>
#include <span>

#include "core/slice.h"
#include "device/aten.h"

namespace zerotrain {

// Where the sequences of a batch lie. They are packed end to end, with no padding. Sequence i has
// the queries from query_offsets[i] up to query_offsets[i + 1], and its keys are counted the same
// way. Its keys may begin before its queries: with a prefix that it shares with an earlier
// sequence, or in generation with the tokens of earlier passes.
struct SequenceLayout {
  // Sequences with nothing cached.
  static SequenceLayout of(std::span<const int64_t> lengths) {
    SequenceLayout layout;
    for (const int64_t length : lengths) layout.add(length, length);
    return layout;
  }

  void add(int64_t queries, int64_t keys) {
    query_offsets.push_back(query_offsets.back() + queries);
    key_offsets.push_back(key_offsets.back() + keys);
  }

  // Adds a sequence that continues the tokens at `prefix`.
  void add_after(Range prefix, int64_t queries) {
    if (!prefix.empty()) prefix_starts[count()] = prefix.begin;
    add(queries, prefix.size() + queries);
  }

  bool shares_prefixes() const { return !prefix_starts.empty(); }
  int64_t count() const { return std::ssize(query_offsets) - 1; }
  std::vector<int64_t> query_lengths() const { return lengths_between(query_offsets); }
  std::vector<int64_t> key_lengths() const { return lengths_between(key_offsets); }

  // The descriptions of the sequences that attention's kernels need on a GPU.
  enum class Upload : uint8_t {
    kFlashOffsets,
    kEfficientOffsets,
    kEfficientBatch,
    kPositions,
    kKeyRows,
    kBothOffsets
  };

  // Returns `upload()`, or what it returned for an earlier layer.
  template <class Function>
  at::Tensor upload_once(Upload which, Function upload) const {
    if (!uploaded) return upload();
    const auto index = static_cast<size_t>(which);
    if (uploaded->size() <= index) uploaded->resize(index + 1);
    at::Tensor& kept = (*uploaded)[index];
    if (!kept.defined()) kept = upload();
    return kept;
  }

  std::vector<int64_t> query_offsets = {0};
  std::vector<int64_t> key_offsets = {0};
  std::map<int64_t, int64_t> prefix_starts;  // by the sequence that continues the prefix
  // If set, attention keeps here what it has uploaded to a GPU, for the next layer to reuse.
  std::shared_ptr<Tensors> uploaded;

 private:
  static std::vector<int64_t> lengths_between(const std::vector<int64_t>& offsets) {
    std::vector<int64_t> lengths(offsets.size() - 1);
    for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = offsets[i + 1] - offsets[i];
    return lengths;
  }
};

}  // namespace zerotrain
