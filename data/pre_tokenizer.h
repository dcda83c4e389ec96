#pragma once

#include <functional>

#include "core/json.h"
#include "core/regex.h"

namespace zerotrain {

// The "pre_tokenizer" of a tokenizer.json: cuts text into words, which merges never cross.
class PreTokenizer {
 public:
  using WordSink = std::function<void(std::string_view)>;

  explicit PreTokenizer(const Json& description);

  void split(std::string_view text, const WordSink& sink) const { split_from(0, text, sink); }

 private:
  // Each match of the pattern becomes a piece, and so does each stretch between matches.
  struct Step {
    std::optional<Regex> pattern;
    bool add_prefix_space = false;
  };

  void add(const Json& description);
  void split_from(size_t step, std::string_view text, const WordSink& sink) const;

  std::vector<Step> steps_;
  bool byte_level_ = false;
};

}  // namespace zerotrain
