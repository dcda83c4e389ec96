// Jinja, as far as chat templates use it, with transformers' settings. A template can touch nothing
// but the variables that it is given and the time `now`, and docs/guides/data.md lists its limits.
#pragma once

#include <ctime>
#include <memory>
#include <string>
#include <vector>

#include "text/jinja/value.h"
#include "zerotrain/slice.h"

namespace zerotrain::jinja {

struct Rendering {
  std::string text;
  // For each of the watched dictionaries, the bytes that were written while an outermost loop was
  // at it. Empty if there were none.
  std::vector<Range> spans;
};

// Safe to share between threads. Errors are InputErrors that start with the line.
class Template {
 public:
  explicit Template(std::string_view source);

  // `now` is shown as UTC.
  Rendering render(const Entries& variables, const List& watched, std::time_t now) const;

 private:
  std::shared_ptr<const Node> root_;
};

}  // namespace zerotrain::jinja
