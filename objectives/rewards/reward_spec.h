#pragma once

#include <string>

#include "generation/scorers.h"

namespace zerotrain {

// One entry of --reward.
struct RewardSpec {
  enum class Kind : uint8_t {
    kScorer,    // exact or number
    kRegex,     // regex:PATTERN
    kOfFile,    // FILE.py:FUNCTION
    kOfCaller,  // any other word, which names a function of the program that runs zerotrain
  };

  // Throws InputError.
  static RewardSpec parse(const std::string& text);
  // The text that `parse` takes, with an absolute path.
  std::string text() const;
  // A function may do with the token ids.
  bool reads_text() const { return kind == Kind::kScorer || kind == Kind::kRegex; }

  Kind kind = Kind::kOfCaller;
  std::string function;
  std::string argument;  // the pattern or the file
  Scorer scorer = Scorer::kExact;

  std::string name;  // in metrics, where no two rewards have the same
  double weight = 1;
};

}  // namespace zerotrain
