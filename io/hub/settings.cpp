#include "io/hub/settings.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "io/error.h"
#include "io/host.h"

namespace ballast::hub {
namespace {

std::string first_of(const char* name, const char* older_name) {
  const std::string value = variable(name);
  return value.empty() ? variable(older_name) : value;
}

// A ~ that was quoted, or written in a file, has not been expanded by a shell.
fs::path expanded(const std::string& path) {
  return path == "~" || path.starts_with("~/") ? variable("HOME") + path.substr(1) : path;
}

fs::path home_folder() {
  if (const std::string home = variable("HF_HOME"); !home.empty()) return expanded(home);
  const std::string caches = variable("XDG_CACHE_HOME");
  if (caches.empty() && variable("HOME").empty()) {
    throw InputError("HOME is not set, so the hub's cache has no place. Set HF_HOME to a folder.");
  }
  return expanded(caches.empty() ? "~/.cache" : caches) / "huggingface";
}

bool is_true(std::string value) {
  for (char& c : value) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::optional<double> seconds_in(const char* name) {
  const std::string text = variable(name);
  if (text.empty()) return std::nullopt;
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end == '\0' && seconds == 0) return std::nullopt;
  if (*end == '\0' && seconds > 0) return std::min(seconds, 86400.0);  // libcurl ignores a limit that is too large
  throw InputError("{} is {:?}. Set it to a number of seconds, such as 60.", name, text);
}

}  // namespace

Settings Settings::from_environment() {
  const std::string cache = first_of("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE");
  std::string endpoint = variable("HF_ENDPOINT");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  return {.cache = fs::absolute(cache.empty() ? home_folder() / "hub" : expanded(cache)),
          .endpoint = endpoint.empty() ? "https://huggingface.co" : endpoint,
          .offline = is_true(first_of("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")),
          .metadata_seconds = seconds_in("HF_HUB_ETAG_TIMEOUT"),
          .stall_seconds = seconds_in("HF_HUB_DOWNLOAD_TIMEOUT").value_or(10)};
}

std::string read_token() {
  if (is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return "";
  std::string token = first_of("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
  std::string origin = "HF_TOKEN";
  if (token.empty()) {
    const std::string chosen = variable("HF_TOKEN_PATH");
    origin = chosen.empty() ? home_folder() / "token" : expanded(chosen);
    std::error_code ignored;
    if (fs::exists(origin, ignored)) token = read_text(origin, 65536);
  }
  token.erase(0, token.find_first_not_of(" \t\r\n"));
  token.erase(token.find_last_not_of(" \t\r\n") + 1);
  if (!std::ranges::all_of(token, [](unsigned char c) { return c > ' ' && c < 0x7F; })) {
    throw InputError("{} holds more than a token. Put only the token in it, on one line.", origin);
  }
  return token;
}

}  // namespace ballast::hub
