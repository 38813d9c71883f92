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

// Returns a figure with an SVG plot from step 0 to `last_step`. Where there are more points than pixels, neighbours are
// drawn as their mean, with a bar from the lowest to the highest.
std::string chart(std::string_view title, const std::vector<Point>& points, int64_t last_step,
                  const std::vector<Mark>& marks);

struct Series {
  std::string name;
  std::vector<Point> points;
};

// The attribute that gives an element the colour of the series at that place.
std::string colour_of(size_t series);

// Like `chart`, with a line in its own colour for each series.
std::string comparison_chart(std::string_view title, const std::vector<Series>& series);

}  // namespace ballast::html
