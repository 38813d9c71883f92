#include "tests/support/support.h"

#include <cstdlib>
#include <utility>

#include "io/error.h"

namespace ballast::test {
namespace {

void set_variable(const std::string& name, const std::optional<std::string>& value) {
  if (value) {
    setenv(name.c_str(), value->c_str(), 1);
  } else {
    unsetenv(name.c_str());
  }
}

}  // namespace

TempFolder::TempFolder() : path_(temporary_sibling(fs::temp_directory_path() / "ballast")) { make_folders(path_); }

TempFolder::~TempFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TempFolder::write(const fs::path& name, std::string_view contents) const {
  fs::path file = path_ / name;
  make_folders(file.parent_path());
  File::create(file).write(contents);
  return file;
}

ScopedEnv::ScopedEnv(std::string name, const std::optional<std::string>& value) : name_(std::move(name)) {
  if (const char* before = std::getenv(name_.c_str())) before_ = before;
  set_variable(name_, value);
}

ScopedEnv::~ScopedEnv() { set_variable(name_, before_); }

std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  ADD_FAILURE() << "the input was accepted";
  return "";
}

}  // namespace ballast::test
