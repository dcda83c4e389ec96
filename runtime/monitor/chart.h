#pragma once

#include <string>
#include <vector>

namespace zerotrain {

struct Series {
  std::string name;
  std::vector<std::pair<double, double>> points;  // finite, by increasing x
  bool dots = false;
};

// Escapes text for HTML.
std::string escaped(std::string_view text);

// A <figure> with an SVG line chart over the steps. The series have the classes s0, s1 and so on.
std::string line_chart(std::string_view title, const std::vector<Series>& series, bool from_zero);

}  // namespace zerotrain
