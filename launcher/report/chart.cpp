#include "launcher/report/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "io/log.h"

namespace ballast::html {
namespace {

constexpr double left = 64;
constexpr double right = 500;
constexpr double top = 10;
constexpr double bottom = 200;
constexpr size_t most_points = 436;  // one for each pixel
constexpr size_t most_dots = 40;

struct Axis {
  double place_of(double value) const { return from + (to - from) * (value - low) / (high - low); }

  // Multiples of 1, 2 or 5 times a power of ten.
  std::vector<double> ticks(double least_gap = 0) const {
    const double rough = (high - low) / 6;
    double gap = std::pow(10.0, std::floor(std::log10(rough)));
    for (const double factor : {2.0, 2.5, 2.0}) gap *= gap < rough ? factor : 1;
    gap = std::max(gap, least_gap);
    std::vector<double> all;
    for (int index = 0; index < 8; ++index)
      if (const double tick = (std::ceil(low / gap) + index) * gap; tick <= high) all.push_back(tick);
    return all;
  }

  double low, high;
  double from, to;  // in pixels
};

Axis value_axis(const std::vector<Point>& points) {
  const auto [least, most] = std::ranges::minmax(points, {}, &Point::value);
  const double margin = std::max({(most.value - least.value) / 20, std::abs(most.value) / 200, 1e-12});
  return {least.value >= 0 ? std::max(0.0, least.value - margin) : least.value - margin, most.value + margin, bottom,
          top};
}

std::string grid(const Axis& steps, const Axis& values) {
  std::string svg;
  for (const double tick : values.ticks())
    svg += fmt::format(
        R"(<path class="grid" d="M{0} {1:.1f}H{2}"/><text x="{3}" y="{1:.1f}" dy="4" text-anchor="end">{4:.6g}</text>)",
        left, values.place_of(tick), right, left - 6, tick);
  for (const double tick : steps.ticks(1))
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:.0f}</text>)", steps.place_of(tick),
                       bottom + 18, tick);
  return svg;
}

std::string curve(std::span<const Point> points, const Axis& steps, const Axis& values) {
  const size_t run = (points.size() + most_points - 1) / most_points;
  std::string line;
  std::string ranges;
  std::string dots;
  for (size_t first = 0; first < points.size(); first += run) {
    const auto part = points.subspan(first, std::min(run, points.size() - first));
    double mean = 0;
    for (const Point& point : part) mean += point.value / static_cast<double>(part.size());
    const auto [least, most] = std::ranges::minmax(part, {}, &Point::value);
    const double x = steps.place_of((part.front().step + part.back().step) / 2);
    line += fmt::format("{:.1f},{:.1f} ", x, values.place_of(mean));
    if (run > 1)
      ranges += fmt::format("M{:.1f} {:.1f}V{:.1f}", x, values.place_of(least.value), values.place_of(most.value));
    if (points.size() <= most_dots)
      dots += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5"><title>step {:.0f}: {:.5g}</title></circle>)", x,
                          values.place_of(mean), part.front().step, mean);
  }
  return fmt::format(R"(<path class="range" d="{}"/><polyline points="{}"/>{})", ranges, line, dots);
}

std::string figure(std::string_view title, const std::string& remark, const std::string& svg) {
  return fmt::format(R"(<figure><figcaption>{0} <span>{1}</span></figcaption>)"
                     R"(<svg viewBox="0 0 524 226" role="img" aria-label="{0}, by step">{2}</svg></figure>)"
                     "\n",
                     escaped(title), remark, svg);
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char c : log::printable(text))
    safe +=
        std::string_view("<>&\"'").find(c) == std::string_view::npos ? std::string(1, c) : fmt::format("&#{};", int{c});
  return safe;
}

// Steps of the golden angle keep neighbours apart, however many there are.
std::string colour_of(size_t series) {
  return fmt::format(R"css(style="--line: hsl({} 70% 45%)")css", (213 + series * 137) % 360);
}

std::string comparison_chart(std::string_view title, const std::vector<Series>& series) {
  std::vector<Point> all;
  for (const Series& it : series) all.insert(all.end(), it.points.begin(), it.points.end());
  if (all.empty()) return chart(title, all, 0, {});
  const Axis steps{0, std::max(1.0, std::ranges::max(all, {}, &Point::step).step), left, right};
  const Axis values = value_axis(all);
  std::string svg = grid(steps, values);
  for (size_t at = 0; at < series.size(); ++at)
    svg += fmt::format("<g {}><title>{}</title>{}</g>", colour_of(at), escaped(series[at].name),
                       curve(series[at].points, steps, values));
  return figure(title, "", svg);
}

std::string chart(std::string_view title, const std::vector<Point>& points, int64_t last_step,
                  const std::vector<Mark>& marks) {
  if (points.empty())
    return fmt::format("<figure><figcaption>{}</figcaption><p>None was recorded.</p></figure>\n", escaped(title));
  const Axis steps{0, static_cast<double>(std::max<int64_t>(1, last_step)), left, right};
  const Axis values = value_axis(points);
  std::string svg = grid(steps, values);
  for (const Mark& mark : marks)
    svg += fmt::format(R"(<path class="{}" d="M{:.1f} {}V{}"><title>step {}: {}</title></path>)", mark.kind,
                       steps.place_of(static_cast<double>(mark.step)), top, bottom, mark.step, escaped(mark.text));
  return figure(title, fmt::format("{:.5g} at step {:.0f}", points.back().value, points.back().step),
                svg + curve(points, steps, values));
}

}  // namespace ballast::html
