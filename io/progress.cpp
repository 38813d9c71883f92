#include "io/progress.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "io/activity.h"
#include "io/log.h"

namespace ballast {

std::string format_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB"};
  auto size = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < units.size(); ++unit) size /= 1024;
  return fmt::format("{:.{}f} {}", size, unit < 2 ? 1 : 2, units.at(unit));
}

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

Progress::Progress(std::string label, Unit unit, int64_t total, int64_t done)
    : label_(std::move(label)), unit_(unit), total_(total), done_at_start_(done) {}

Progress::~Progress() { log::show_status(""); }

void Progress::update(int64_t done, std::string_view detail) {
  ++activity.work;
  if (since_logged_.seconds() >= 30) {
    report(done, detail);
  } else if (since_drawn_.seconds() >= 0.1) {
    log::show_status(describe(done, detail, true));
    since_drawn_ = {};
  }
}

void Progress::report(int64_t done, std::string_view detail) {
  log::record_progress(describe(done, detail, false));
  log::show_status(describe(done, detail, true));
  since_drawn_ = since_logged_ = {};
}

std::string Progress::describe(int64_t done, std::string_view detail, bool with_bar) const {
  const auto amount = [&](int64_t value) { return unit_ == Unit::bytes ? format_bytes(value) : std::to_string(value); };
  std::string line = fmt::format("{} {}", label_, amount(done));
  if (total_ > 0) line += "/" + amount(total_);
  if (with_bar && total_ > 0) {
    constexpr int64_t width = 16;
    line += fmt::format(" [{:<{}}]", std::string(std::clamp<int64_t>(width * done / total_, 0, width), '#'), width);
  }
  if (!detail.empty()) line += fmt::format("  {}", detail);
  if (done > done_at_start_ && done < total_) {
    const double pace = since_start_.seconds() / static_cast<double>(done - done_at_start_);
    line += fmt::format("  {} left", format_duration(pace * static_cast<double>(total_ - done)));
  }
  return line;
}

}  // namespace ballast
