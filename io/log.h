#pragma once

#include <fmt/format.h>

#include <functional>
#include <string_view>
#include <utility>

#include "io/files.h"

// Messages for the user, on stderr. Thread-safe.
namespace ballast::log {

enum class Level { info, warning, error };

void write(Level level, std::string_view message);

// From now on, also appends each message to `path`, with its time.
void copy_to(const fs::path& path);

// From now on, hands each message to `listener` in place of stderr.
void divert(std::function<void(Level, std::string_view)> listener);

// Writes a line to the file of `copy_to` alone.
void record(std::string_view line);

// Messages quote users' files, whose control characters must not reach a terminal.
std::string printable(std::string_view message);

// As a line of a log file.
std::string stamped(std::string_view message);

// Drops all but errors. The ranks other than the first call this, so that a message is shown once.
void silence();

// Whether a person is watching stderr, directly or through mpirun.
bool on_terminal();

// Shows `line` below the messages, in place of the last such line; an empty one removes it. Only on a terminal.
void show_status(std::string_view line);

// Progress as a plain line: always in the log file, and on stderr unless a terminal shows the status instead.
void record_progress(std::string_view line);

template <typename... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::info, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::warning, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace ballast::log
