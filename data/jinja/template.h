// Jinja, as far as chat templates use it, with transformers' settings. A template can touch nothing
// but the variables that it is given and the time `now`, and docs/data.md lists its limits.
#pragma once

#include <ctime>

#include "data/jinja/value.h"

namespace zerotrain::jinja {

// Safe to share between threads. Errors are InputErrors that start with the line.
class Template {
 public:
  explicit Template(std::string_view source);

  // `now` is shown as UTC.
  std::string render(const Entries& variables, std::time_t now) const;

 private:
  std::shared_ptr<const Node> root_;
};

}  // namespace zerotrain::jinja
