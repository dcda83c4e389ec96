#include "runtime/monitor/chart.h"

#include <algorithm>
#include <cmath>

#include "core/text.h"

namespace zerotrain {
namespace {

constexpr double kWidth = 480;
constexpr double kHeight = 230;

// Maps values to pixels, with round ticks.
class Axis {
 public:
  Axis(double least, double most, double first_pixel, double last_pixel, double finest)
      : first_pixel_(first_pixel), last_pixel_(last_pixel) {
    const double span = std::max({most - least, std::abs(most) * 1e-3, 1e-12});
    const double decade = std::pow(10, std::floor(std::log10(span / 5)));
    const double wanted = span / 5 / decade;
    tick_ = std::max(finest, decade * (wanted > 5 ? 10 : wanted > 2 ? 5 : wanted > 1 ? 2 : 1));
    first_ = std::floor(least / tick_);
    count_ = std::max(1, static_cast<int>(std::ceil(most / tick_) - first_));
  }

  double pixel(double value) const {
    return std::lerp(first_pixel_, last_pixel_, (value / tick_ - first_) / count_);
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (int i = 0; i <= count_; ++i) values.push_back((first_ + i) * tick_);
    return values;
  }

 private:
  double first_pixel_;
  double last_pixel_;
  double tick_;
  double first_;
  int count_;
};

std::string drawn(const Series& series, size_t index, const Axis& x, const Axis& y) {
  std::string line;
  std::string dots;
  for (const auto& [step, value] : series.points) {
    line += formatted("{:.1f},{:.1f} ", x.pixel(step), y.pixel(value));
    if (series.dots || series.points.size() == 1) {
      dots += formatted(
          R"(<circle cx="{:.1f}" cy="{:.1f}" r="3"><title>step {:.0f}: {:.5g}</title></circle>)",
          x.pixel(step), y.pixel(value), step, value);
    }
  }
  return formatted(R"(<g class="s{}"><polyline points="{}"/>{}</g>)", index, line, dots);
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string html;
  for (const char letter : text)
    html += std::string_view("<>&\"'").find(letter) != std::string_view::npos
                ? formatted("&#{};", int{letter})
                : std::string(1, letter);
  return html;
}

std::string line_chart(std::string_view title, const std::vector<Series>& series, bool from_zero) {
  double last_step = 1;
  double least = from_zero ? 0 : INFINITY;
  double most = -INFINITY;
  std::string legend;
  for (size_t i = 0; i < series.size(); ++i) {
    if (series.size() > 1 && !series[i].points.empty())
      legend += formatted(R"( <span class="s{}">{}</span>)", i, escaped(series[i].name));
    for (const auto& [step, value] : series[i].points) {
      last_step = std::max(last_step, step);
      least = std::min(least, value);
      most = std::max(most, value);
    }
  }
  const std::string caption =
      formatted("<figure><figcaption>{}{}</figcaption>", escaped(title), legend);
  if (std::isinf(most)) return caption + "<p>No step has a value.</p></figure>\n";

  const Axis x(0, last_step, 60, kWidth - 22, 1);
  const Axis y(least, most, kHeight - 24, 8, 0);
  std::string svg = formatted(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="{} by step">)",
                              kWidth, kHeight, escaped(title));
  for (const double tick : y.ticks()) {
    svg += formatted(
        R"(<line x1="60" x2="{0}" y1="{1:.1f}" y2="{1:.1f}"/><text x="54" y="{1:.1f}" dy="4" text-anchor="end">{2:.6g}</text>)",
        kWidth - 22, y.pixel(tick), tick);
  }
  for (const double tick : x.ticks())
    svg += formatted(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:.0f}</text>)", x.pixel(tick),
                     kHeight - 6, tick);
  for (size_t i = 0; i < series.size(); ++i) svg += drawn(series[i], i, x, y);
  return caption + svg + "</svg></figure>\n";
}

}  // namespace zerotrain
