#pragma once

#include <string>
#include <vector>

namespace ballast::html {

// Makes any text safe between tags, and within a quoted attribute.
std::string escaped(std::string_view text);

struct Point {
  double step;
  double value;
};

struct Mark {
  int64_t step;
  std::string kind;  // its CSS class
  std::string text;
};

// A figure with an SVG plot from step 0 to `last_step`. Many points are drawn as the means of runs, over their ranges.
std::string chart(std::string_view title, const std::vector<Point>& points, int64_t last_step,
                  const std::vector<Mark>& marks);

}  // namespace ballast::html
