// Reading and writing short texts.
#pragma once

#include "zerotrain/text.h"

namespace zerotrain {

// Joins items as "a, b or c".
std::string alternatives(std::vector<std::string> items);

// Parses "12GiB", "5 GB", "500M" or a plain number. Throws an InputError that names `origin`.
int64_t parse_bytes(std::string_view text, std::string_view origin);

// Parses "90", "45s", "10m", "2h" or "1d" into seconds. Throws an InputError that names `origin`.
double parse_seconds(std::string_view text, std::string_view origin);
// A duration as text, such as "45 s" or "10 min".
std::string human_seconds(double seconds);

// Lists numbers as ranges: "0-2, 5" for 0, 1, 2 and 5.
std::string listed_ranges(const std::vector<int>& increasing);

// The parts between separators, without the spaces around them. Empty ones stay.
std::vector<std::string> split(std::string_view text, char separator);

// Parses a non-negative integer. The text must hold nothing else.
std::optional<int> parse_count(std::string_view text);

std::string lowercase(std::string_view text);

// The value of an environment variable, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

}  // namespace zerotrain
