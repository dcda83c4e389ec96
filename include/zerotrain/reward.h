// The rewards of `train --objective grpo`, for a program that brings its own.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>

#include "zerotrain/generation.h"

namespace zerotrain {

// A prompt, its record, and the answers that the model gave.
struct AnsweredPrompt {
  struct Answer : Completion {
    std::string text;  // UTF-8, without special tokens; empty if the model has no tokenizer
  };

  std::vector<int32_t> ids;
  // JSON: a string, a list of messages, or null if the record has only token ids.
  std::string prompt;
  std::map<std::string, std::string> columns;  // each value is JSON
  std::optional<std::string> reference;        // the record's own answer
  std::vector<Answer> answers;
};

struct RewardBatch {
  std::span<const AnsweredPrompt> prompts;
  int64_t steps_done = 0;
  int64_t total_steps = 0;
};

struct RewardScores {
  // One for each answer of each prompt, in order. An empty one means that the reward does not
  // apply.
  std::vector<std::optional<double>> rewards;
  std::map<std::string, double> metrics;  // added to the step's metrics
  // Added to the answers' lines in completions.jsonl. Each has a JSON value for each answer.
  std::map<std::string, std::vector<std::string>> columns;
};

// Only rank 0 calls a reward. An exception in it ends the run, with a checkpoint.
using Reward = std::function<RewardScores(const RewardBatch& batch)>;
using Rewards = std::map<std::string, Reward>;  // by name

}  // namespace zerotrain
