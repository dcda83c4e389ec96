// Reading and writing short texts.
#pragma once

#include "zerotrain/text.h"

namespace zerotrain {

// "a, b or c".
std::string alternatives(std::vector<std::string> items);

// "12GiB", "5 GB", "500M" or a plain number. Throws InputError that names `origin`.
int64_t parse_bytes(std::string_view text, std::string_view origin);

// Seconds, from "90", "45s", "10m", "2h" or "1d". Throws InputError that names `origin`.
double parse_seconds(std::string_view text, std::string_view origin);
// "45 s" or "10 min".
std::string human_seconds(double seconds);

// "0-2, 5" for 0, 1, 2 and 5.
std::string listed_ranges(const std::vector<int>& increasing);

// The parts between separators, without the spaces around them. Empty ones stay.
std::vector<std::string> split(std::string_view text, char separator);

// Digits and nothing else.
std::optional<int> parse_count(std::string_view text);

std::string lowercase(std::string_view text);

// An environment variable that is set and not empty.
std::optional<std::string> environment(const char* name);

}  // namespace zerotrain
