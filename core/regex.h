#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/slice.h"

namespace zerotrain {

// A Perl-style pattern over valid UTF-8, through PCRE2. Safe to share between threads.
class Regex {
 public:
  // Throws InputError, which starts with `origin`, if the pattern is malformed.
  Regex(const std::string& pattern, std::string_view origin);

  // The byte range of the first non-empty match at or after `from`.
  std::optional<Range> find_nonempty(std::string_view text, int64_t from = 0) const;

  // These behave like Python's re.search and re.match.
  bool is_found_in(std::string_view text) const { return find(text, 0, 0).has_value(); }
  bool matches_start_of(std::string_view text) const;

 private:
  std::optional<Range> find(std::string_view text, int64_t from, uint32_t options) const;

  std::shared_ptr<void> code_;
};

// Whether all of `text`, which may be any bytes, is ASCII and matches.
bool is_ascii_match(std::string_view text, std::string_view pattern);

}  // namespace zerotrain
