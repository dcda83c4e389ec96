// Jinja, as far as chat templates use it, with transformers' settings. A template can touch nothing
// but the variables that it is given and the clock, and docs/data.md lists its limits.
#pragma once

#include "data/jinja/value.h"

namespace zerotrain::jinja {

// Safe to share between threads. Errors are InputErrors that start with the line.
class Template {
 public:
  explicit Template(std::string_view source);

  std::string render(const Entries& variables) const;

 private:
  std::shared_ptr<const Node> root_;
};

}  // namespace zerotrain::jinja
