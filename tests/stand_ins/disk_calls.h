#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

// disk_calls.cpp stands in front of the C library's calls that change a file system, and asks `intercept` about each.
namespace ballast::test {

struct DiskCall {
  // It is create, write, sync, drop (of cached pages), rename or delete. Direct I/O also has reserve, read (in the
  // background) and fetch (at once).
  std::string_view kind;
  std::filesystem::path path;
};

// Defined by whoever links disk_calls.cpp. Returns nothing to make the call, an errno to fail it, or 0 to skip it.
std::optional<int> intercept(const DiskCall& call);

}  // namespace ballast::test
