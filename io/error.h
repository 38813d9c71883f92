#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace ballast {

enum class ExitStatus { done = 0, failed = 1, bad_input = 2, does_not_fit = 3, stopped = 75 };

// An error that is shown to the user as it stands, and ends the program with its status.
class Error : public std::runtime_error {
 public:
  Error(ExitStatus status, const std::string& message) : std::runtime_error(message), status_(status) {}
  ExitStatus status() const { return status_; }

 private:
  ExitStatus status_;
};

// Something that the user gave is wrong. The message names the file, the place in it, and the remedy.
class InputError : public Error {
 public:
  template <typename... Args>
  explicit InputError(fmt::format_string<Args...> format, Args&&... args)
      : Error(ExitStatus::bad_input, fmt::format(format, std::forward<Args>(args)...)) {}
};

// The input was fine, and the work failed: a full disk, a lost connection, a loss that isn't finite.
class Failure : public Error {
 public:
  template <typename... Args>
  explicit Failure(fmt::format_string<Args...> format, Args&&... args)
      : Error(ExitStatus::failed, fmt::format(format, std::forward<Args>(args)...)) {}
};

inline ExitStatus exit_status_of(const std::exception& error) {
  const auto* known = dynamic_cast<const Error*>(&error);
  return known != nullptr ? known->status() : ExitStatus::failed;
}

}  // namespace ballast
