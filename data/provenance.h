// What was seen and done on the way from the files to the samples.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/json.h"

namespace zerotrain {

// Raise it when the same files would give other samples. Caches and checkpoints record it.
constexpr int kSampleRules = 4;

using Histogram = std::map<int64_t, int64_t>;  // how many have each length

struct LongRecord {
  std::string file;
  int64_t line = 0;
  int64_t tokens = 0;
};

// What was too long, and is not trained.
struct LeftOut {
  int64_t cut_samples = 0;
  int64_t dropped_samples = 0;
  int64_t tokens = 0;
  int64_t target_tokens = 0;
};

struct Provenance {
  int64_t records = 0;
  int64_t skipped_records = 0;        // by --skip-bad-records
  std::vector<std::string> warnings;  // about the files, for each run that uses the samples
  Histogram lengths;                  // before any was cut or split
  Histogram whole_lengths;            // the same, of the records that cannot be split
  std::vector<LongRecord> longest;    // the first few of those, longest first
  bool has_text = false;              // which is split, so its samples grow with --seq-len
  LeftOut left_out;
  // If there are chats: the tokens that end their answers, and their calls of tools.
  std::optional<int32_t> end_of_turn;
  std::optional<int32_t> end_of_call;
  int64_t untrained = 0;  // sequences without a target
  int64_t closed_chats = 0;
  int64_t equal_pairs = 0;           // which are left out
  std::optional<int64_t> clock;      // if a template may have printed the date
  std::vector<int64_t> source_ends;  // among the samples

  void add_whole(LongRecord record);

  // "2 records have more than 512 tokens: a.jsonl, line 7 (900); a.jsonl, line 2 (600)". Nothing if
  // none has.
  std::optional<std::string> describe_longer_than(int64_t length) const;
};

void to_json(Json& json, const LeftOut& left_out);
void to_json(Json& json, const Provenance& provenance);
void from_json(const Json& json, Provenance& provenance);

}  // namespace zerotrain
