#pragma once

#include <functional>

#include "text/tokenizer/text_pattern.h"

namespace zerotrain {

// The "pre_tokenizer" of a tokenizer.json. It splits text into words, which merges never cross.
class PreTokenizer {
 public:
  using WordSink = std::function<void(std::string_view)>;

  explicit PreTokenizer(const Json& description);

  // Whether the vocabulary is made of bytes rather than characters.
  bool byte_level() const { return byte_level_; }

  void split(std::string_view text, TextPlace place, const WordSink& sink) const {
    split_from(0, text, place, sink);
  }

 private:
  // What becomes of a pattern's matches.
  enum class Behavior : uint8_t {
    kIsolated,
    kRemoved,
    kMergedWithPrevious,
    kMergedWithNext,
    kContiguous
  };

  // A step first replaces the spaces, then adds the prefix, and then splits at the pattern.
  struct Step {
    std::optional<TextPattern> pattern;
    Behavior behavior = Behavior::kIsolated;
    bool invert = false;
    std::string space;   // the replacement for a space; empty if spaces stay
    std::string prefix;  // added to a piece that does not start with it
    bool prefix_start_only = false;
  };

  static Behavior behavior_in(const Json& description);
  Step read_step(const Json& description);
  void split_from(size_t index, std::string_view text, TextPlace place, const WordSink& sink) const;

  std::vector<Step> steps_;
  bool byte_level_ = false;
};

}  // namespace zerotrain
