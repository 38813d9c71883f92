#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace ballast {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

std::string format_bytes(int64_t bytes);      // "1.50 GiB"
std::string format_duration(double seconds);  // "45s", "3m05s", "2h07m"

// A bar with the time left on a terminal; elsewhere a plain line now and then. Use it from one thread at a time.
class Progress {
 public:
  enum class Unit { bytes, count };

  // `done` is what an earlier attempt finished, and doesn't count towards the rate. A `total` of 0 is unknown.
  Progress(std::string label, Unit unit, int64_t total, int64_t done = 0);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // Cheap enough to call often: it draws ten times a second at most, and logs every 30 seconds.
  void update(int64_t done, std::string_view detail = {});
  // Always draws and logs.
  void report(int64_t done, std::string_view detail);

 private:
  std::string describe(int64_t done, std::string_view detail, bool with_bar) const;

  std::string label_;
  Unit unit_;
  int64_t total_;
  int64_t done_at_start_;
  Stopwatch since_start_;
  Stopwatch since_drawn_;
  Stopwatch since_logged_;
};

}  // namespace ballast
