// Records what was found and done while the data files were turned into samples.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/json.h"

namespace zerotrain {

// Raise this number when the same files would give other samples. Caches and checkpoints record it.
constexpr int kSampleRules = 4;

using Histogram = std::map<int64_t, int64_t>;  // from a length in tokens to its count

struct LongRecord {
  std::string file;
  int64_t line = 0;
  int64_t tokens = 0;
};

// Counts what was too long, and so is not trained on.
struct LeftOut {
  int64_t truncated_samples = 0;
  int64_t dropped_samples = 0;
  int64_t tokens = 0;
  int64_t target_tokens = 0;
};

struct Provenance {
  int64_t records = 0;
  int64_t skipped_records = 0;        // by --skip-bad-records
  std::vector<std::string> warnings;  // about the files; each run that uses the samples logs them
  Histogram lengths;                  // before truncation and splitting
  Histogram whole_lengths;            // the lengths of the records that cannot be split
  std::vector<LongRecord> longest;    // the longest few records that cannot be split, in order
  bool has_text = false;              // plain text is split, so its samples grow with --seq-len
  LeftOut left_out;
  // The tokens that end a chat's answers and its tool calls, if the data has any.
  std::optional<int32_t> end_of_turn;
  std::optional<int32_t> end_of_tool_call;
  int64_t untrained = 0;             // sequences without a target
  int64_t closed_chats = 0;          // chats to which the end-of-text token was added
  int64_t equal_pairs = 0;           // pairs that were left out because their answers are equal
  std::optional<int64_t> clock;      // set if a template may have printed the date
  std::vector<int64_t> source_ends;  // for each source, the index after its last sample
  // These two are known only for prompts.
  bool has_chats = false;
  std::set<std::string> columns;  // of any record

  void add_whole(LongRecord record);

  // Returns, for example, "2 records have more than 512 tokens: a.jsonl, line 7 (900); a.jsonl,
  // line 2 (600)". Returns nothing if no record is that long.
  std::optional<std::string> describe_longer_than(int64_t length) const;
};

void to_json(Json& json, const LeftOut& left_out);
void to_json(Json& json, const Provenance& provenance);
void from_json(const Json& json, Provenance& provenance);

}  // namespace zerotrain
