#include "io/log.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/basic_file_sink.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>

#include "io/error.h"

namespace ballast::log {
namespace {

struct State {
  std::mutex mutex;
  std::optional<spdlog::logger> file;
  std::function<void(Level, std::string_view)> listener;
  std::string status;
  bool silent = false;
};

State& state() {
  static State instance;
  return instance;
}

std::optional<int> width_of(int descriptor) {
  winsize size{};
  if (ioctl(descriptor, TIOCGWINSZ, &size) != 0) return std::nullopt;
  return size.ws_col > 0 ? size.ws_col : 80;
}

std::optional<int> find_terminal_width() {
  const char* kind = std::getenv("TERM");
  if (kind != nullptr && std::string_view(kind) == "dumb") return std::nullopt;
  if (isatty(STDERR_FILENO) != 0) return width_of(STDERR_FILENO);
  if (std::getenv("OMPI_COMM_WORLD_RANK") == nullptr) return std::nullopt;
  // mpirun gives a rank a pipe, and copies it to its own stderr.
  std::error_code error;
  const fs::path target = fs::read_symlink(fmt::format("/proc/{}/fd/2", getppid()), error);
  if (error || !text_of(target).starts_with("/dev/pts/")) return std::nullopt;
  const int descriptor = open(target.c_str(), O_WRONLY | O_NOCTTY | O_CLOEXEC);
  if (descriptor < 0) return std::nullopt;
  const auto width = width_of(descriptor);
  close(descriptor);
  return width;
}

std::optional<int> terminal_width() {
  static const auto width = find_terminal_width();
  return width;
}

// mpirun forwards whole lines, so the status ends in a line break, and is erased by moving up.
void print(State& shown, std::string_view lines, std::string_view status) {
  std::string text = shown.status.empty() ? "" : "\x1b[A\x1b[2K";
  text += lines;
  shown.status = status;
  if (!shown.status.empty()) text += shown.status + "\n";
  std::fwrite(text.data(), 1, text.size(), stderr);
}

std::string_view prefix_of(Level level) {
  if (level == Level::error) return "error: ";
  return level == Level::warning ? "warning: " : "";
}

}  // namespace

std::string printable(std::string_view message) {
  std::string text;
  for (const char c : message) {
    const auto byte = static_cast<unsigned char>(c);
    if ((byte < 0x20 && c != '\n' && c != '\t') || byte == 0x7f) {
      text += fmt::format("\\x{:02x}", byte);
    } else {
      text += c;
    }
  }
  return text;
}

std::string stamped(std::string_view message) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  return fmt::format("{:%F %T} {}\n", local, printable(message));
}

void write(Level level, std::string_view message) {
  State& shown = state();
  const std::scoped_lock lock(shown.mutex);
  if (shown.silent && level != Level::error) return;
  const std::string line = fmt::format("{}{}", prefix_of(level), printable(message));
  if (shown.file) shown.file->log(spdlog::level::info, spdlog::string_view_t(line));
  shown.listener ? shown.listener(level, message) : print(shown, line + "\n", shown.status);
}

void copy_to(const fs::path& path) {
  const std::scoped_lock lock(state().mutex);
  try {
    auto& file = state().file.emplace("ballast", std::make_shared<spdlog::sinks::basic_file_sink_st>(text_of(path)));
    file.set_pattern("%Y-%m-%d %H:%M:%S %v");
    file.flush_on(spdlog::level::info);
    file.set_error_handler([](const std::string&) {});  // on a full disk the messages still reach stderr
  } catch (const spdlog::spdlog_ex& error) {
    throw InputError("{}. Choose a place that you can write to.", error.what());
  }
}

void divert(std::function<void(Level, std::string_view)> listener) {
  const std::scoped_lock lock(state().mutex);
  state().listener = std::move(listener);
}

void record(std::string_view line) {
  const std::scoped_lock lock(state().mutex);
  if (state().file) state().file->log(spdlog::level::info, spdlog::string_view_t(printable(line)));
}

void silence() {
  const std::scoped_lock lock(state().mutex);
  state().silent = true;
}

bool on_terminal() { return terminal_width().has_value(); }

void show_status(std::string_view line) {
  const std::scoped_lock lock(state().mutex);
  if (state().silent || !on_terminal()) return;
  print(state(), "", printable(line).substr(0, *terminal_width() - 1));  // a wrapped line couldn't be erased
}

void record_progress(std::string_view line) { on_terminal() ? record(line) : write(Level::info, line); }

}  // namespace ballast::log
