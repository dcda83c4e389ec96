#include "core/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "core/error.h"

namespace zerotrain {
namespace {

std::string error_text(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

}  // namespace

Regex::Regex(const std::string& pattern, std::string_view origin) {
  int error = 0;
  PCRE2_SIZE position = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                   PCRE2_UTF | PCRE2_UCP, &error, &position, nullptr);
  if (code == nullptr) {
    throw InputError("{}: \"{}\" is not a valid regular expression: {} at character {}", origin,
                     pattern, error_text(error), position);
  }
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // if it fails, matching is interpreted
  code_ = {code, pcre2_code_free};
}

std::optional<Range> Regex::find(std::string_view text, int64_t from, uint32_t options) const {
  thread_local const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const auto run = [&](uint32_t engine) {
    return pcre2_match(static_cast<const pcre2_code*>(code_.get()),
                       reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                       PCRE2_NO_UTF_CHECK | options | engine, match.get(), nullptr);
  };
  int status = run(0);
  if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = run(PCRE2_NO_JIT);
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) throw InputError("a regular expression gave up: {}", error_text(status));
  const PCRE2_SIZE* span = pcre2_get_ovector_pointer(match.get());
  return Range{static_cast<int64_t>(span[0]), static_cast<int64_t>(span[1])};
}

std::optional<Range> Regex::find_nonempty(std::string_view text, int64_t from) const {
  return find(text, from, PCRE2_NOTEMPTY);
}

bool Regex::matches_start_of(std::string_view text) const {
  return find(text, 0, PCRE2_ANCHORED).has_value();
}

bool is_ascii_match(std::string_view text, std::string_view pattern) {
  return std::ranges::all_of(text, [](char byte) { return (byte & 0x80) == 0; }) &&
         Regex(formatted(R"((?:{})\z)", pattern), "").matches_start_of(text);
}

}  // namespace zerotrain
