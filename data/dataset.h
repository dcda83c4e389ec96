// Tokenised samples in a memory-mapped file. A sample is one sequence, except that a pack or a
// preference pair has several. The file holds:
//
//   samples   for each sequence: its length, whether labels follow, its tokens, perhaps its labels.
//             In a dataset of prompts, the size and the bytes of an attachment follow
//   index     for each sample: where it starts, and its sizes
//   summary   JSON, and then the offsets of the index and of the summary
//   checksum  of everything before it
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
  int64_t squared_lengths = 0;  // attention's work is proportional to this sum
  int64_t pairs = 0;

  SampleSize& operator+=(const SampleSize& other);
};

// Copies of a Dataset share one memory mapping. It is safe to read from several threads.
class Dataset {
 public:
  Dataset() = default;
  // Throws Error unless a DatasetWriter has finished the file.
  explicit Dataset(const File& file);
  // Verifies the file's checksum, which reads the whole file.
  static bool is_intact(const File& file, Log& log);

  int64_t size() const { return std::ssize(index_); }
  // Gives each source a fraction of an epoch in proportion to its weight. The epoch's length stays
  // the same. Throws InputError.
  void mix(const std::vector<double>& weights);
  // How many of an epoch's samples each source gives. Empty unless `mix` was called.
  const std::vector<int64_t>& quotas() const { return quotas_; }
  Range samples_of_source(size_t source) const;
  const SampleSize& total() const { return total_; }
  const Provenance& provenance() const { return provenance_; }
  // The fingerprint is equal for equal samples in the same order, whatever files they came from.
  const std::string& fingerprint() const { return fingerprint_; }

  // The most tokens that any `samples` samples have together.
  int64_t most_tokens_in(int64_t samples) const {
    return most_tokens_if_truncated(samples, INT64_MAX);
  }
  int64_t most_tokens_if_truncated(int64_t samples, int64_t length) const;

  SampleSize size_of_sample(int64_t index) const;
  // The numbers of target tokens in a preference pair's chosen answer and in its rejected answer.
  std::array<int64_t, 2> targets_of_answers(int64_t index) const;
  std::vector<Sequence> operator[](int64_t index) const;
  // Only for a sample that was added with one.
  std::string_view attachment_of(int64_t index) const;

  // For each token id, whether any sample contains it. Reads every sample.
  std::vector<bool> tokens_used(int64_t vocabulary) const;

  // Releases the mapped pages that were read to the page cache, so that the process stays small.
  void release_pages() const;

 private:
  friend class DatasetWriter;
  struct Entry {
    int64_t offset;
    int32_t sequences;
    int32_t chosen_sequences;  // 0 unless the sample is a preference pair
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

// Writes the file that a Dataset maps. The writer's memory use does not grow with the data.
class DatasetWriter {
 public:
  // Until `finish`, the index is kept in a temporary file in the folder `scratch`.
  DatasetWriter(const File& file, const Path& scratch)
      : file_(file), index_file_(File::create_unnamed(scratch)) {}

  // A preference pair starts with the sequences of its chosen answer, and `chosen` is their number.
  void add(std::span<const Sequence> sample, size_t chosen = 0, std::string_view attachment = {});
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
