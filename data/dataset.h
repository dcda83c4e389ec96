// Tokenised samples, in a memory-mapped file. A sample is one sequence; a pack or a pair has
// several.
//
//   samples   for each sequence: its length, whether labels follow, its tokens, perhaps its labels
//   index     for each sample: where it starts, and its sizes
//   summary   JSON, and then the offsets of the index and of the summary
//   checksum  of all that
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/checksum.h"
#include "data/provenance.h"
#include "models/token_batch.h"
#include "zerotrain/observer.h"

namespace zerotrain {

struct SampleSize {
  int64_t sequences = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t squared_lengths = 0;  // which attention's work goes by
  int64_t pairs = 0;

  SampleSize& operator+=(const SampleSize& other);
};

// Copies share the mapping. Safe from several threads.
class Dataset {
 public:
  Dataset() = default;
  // Throws Error unless a DatasetWriter has finished the file.
  explicit Dataset(const File& file);
  // Reads all of it.
  static bool is_intact(const File& file, Log& log);

  int64_t size() const { return std::ssize(index_); }
  // Gives each source this share of an epoch, which stays as long. Throws InputError.
  void mix(const std::vector<double>& weights);
  // Then how many of an epoch's samples each has; otherwise empty.
  const std::vector<int64_t>& quotas() const { return quotas_; }
  Range samples_of_source(size_t source) const;
  const SampleSize& total() const { return total_; }
  const Provenance& provenance() const { return provenance_; }
  // Equal for equal samples in the same order, whatever files they came from.
  const std::string& fingerprint() const { return fingerprint_; }

  // The most tokens that this many samples have together.
  int64_t most_tokens_in(int64_t samples) const {
    return most_tokens_if_truncated(samples, INT64_MAX);
  }
  int64_t most_tokens_if_truncated(int64_t samples, int64_t length) const;

  SampleSize size_of_sample(int64_t index) const;
  // Of a pair: how many its chosen answer has, and its rejected one.
  std::array<int64_t, 2> targets_of_answers(int64_t index) const;
  std::vector<Sequence> operator[](int64_t index) const;

  // For each id, whether any sample has it. Reads all of them.
  std::vector<bool> tokens_used(int64_t vocabulary) const;

  // Hands the pages that were read back to the page cache, so that the process stays small.
  void release_pages() const;

 private:
  friend class DatasetWriter;
  struct Entry {
    int64_t offset;
    int32_t sequences;
    int32_t chosen_sequences;  // 0 unless it is a pair
    int64_t tokens;
    int64_t targets;
    int64_t squared_lengths;
  };

  std::shared_ptr<const std::byte> bytes_;
  int64_t byte_count_ = 0;
  std::span<const Entry> index_;
  SampleSize total_;
  Histogram lengths_;
  Provenance provenance_;
  std::string fingerprint_;
  std::vector<int64_t> quotas_;
};

// Its memory does not grow with the data.
class DatasetWriter {
 public:
  // The index waits in a file of its own, in `scratch`.
  DatasetWriter(const File& file, const Path& scratch)
      : file_(file), index_file_(File::create_unnamed(scratch)) {}

  // A pair has the sequences of its chosen answer first, and `chosen` says how many those are.
  void add(std::span<const Sequence> sample, size_t chosen = 0);
  int64_t samples() const { return samples_; }
  void finish(const Provenance& provenance);

 private:
  void append(std::string_view bytes);
  void flush();

  const File& file_;
  File index_file_;
  std::string pending_;
  std::string pending_index_;
  int64_t written_ = 0;
  int64_t samples_ = 0;
  SampleSize total_;
  Histogram lengths_;
  Checksum fingerprint_;
  Checksum checksum_;
};

}  // namespace zerotrain
