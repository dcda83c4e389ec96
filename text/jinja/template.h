// The subset of Jinja that chat templates use, with transformers' settings. A template can reach
// only the variables that it is given and the time `now`. docs/reference/limits.md lists the limits
// on its size and its work.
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
  // For each watched dictionary, the bytes that an outermost loop wrote in its iteration for that
  // dictionary. The range is empty if there were none.
  std::vector<Range> spans;
};

// Safe to share between threads. Errors are InputErrors that start with the line number.
class Template {
 public:
  explicit Template(std::string_view source);

  // `now` is shown as UTC.
  Rendering render(const Entries& variables, const List& watched, std::time_t now) const;

 private:
  std::shared_ptr<const Node> root_;
};

}  // namespace zerotrain::jinja
