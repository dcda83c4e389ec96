#pragma once

#include <functional>

#include "text/tokenizer/text_pattern.h"

namespace zerotrain {

// The "normalizer" of a tokenizer.json.
class Normalizer {
 public:
  using Step = std::function<std::string(std::string_view text, TextPlace place)>;

  explicit Normalizer(const Json& description);

  std::string operator()(std::string_view text, TextPlace place) const;

 private:
  std::vector<Step> steps_;
};

}  // namespace zerotrain
