#include "trainer/plan/offload_folder.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <regex>

#include "io/error.h"
#include "io/host.h"
#include "io/log.h"

namespace ballast {

fs::path offload_folder(const Config& config) {
  static const std::regex reference(R"(\$(?:(\w+)|\{(\w+)\}))");
  std::string expanded;
  std::string rest = config.hardware.offload_folder;
  for (std::smatch found; std::regex_search(rest, found, reference); rest = found.suffix()) {
    const std::string name = found.str(1) + found.str(2);
    if (variable(name.c_str()).empty())
      throw InputError("offload.folder names ${}, which isn't set on {}. Set it, or give the folder's path.", name,
                       host_name());
    expanded += found.prefix().str() + variable(name.c_str());
  }
  return expanded + rest;
}

int open_scratch_file(const fs::path& folder) {
  const auto refuse = [&](std::string_view reason) {
    return InputError("offload.folder, {}, can't be used on {}: {}. Name a folder that exists on each node's own disk.",
                      text_of(folder), host_name(), reason);
  };
  if (struct statfs system{}; statfs(folder.c_str(), &system) == 0 && system.f_type == TMPFS_MAGIC)
    throw refuse("it is in memory, and not on a disk");
  const int descriptor = open(folder.c_str(), O_RDWR | O_TMPFILE | O_DIRECT | O_CLOEXEC, 0600);
  if (descriptor >= 0) return descriptor;
  const bool lacks_feature = errno == EOPNOTSUPP || errno == EINVAL;
  throw refuse(lacks_feature ? "its file system lacks direct I/O or unnamed files" : std::strerror(errno));
}

OffloadRoom offload_room(const Config& config) {
  if (config.hardware.offload_folder.empty()) return {};
  try {
    const fs::path folder = offload_folder(config);
    close(open_scratch_file(folder));
    // Others use the disk too. Rounding gives like nodes like plans.
    const auto room = static_cast<int64_t>(fs::space(folder).available / 50 * 49);
    return {room - room % (int64_t{1} << (room > int64_t{32} << 30 ? 30 : 20))};
  } catch (const InputError& error) {
    return {0, error.what()};
  }
}

bool insists_on_disk(const Config& config) {
  const TuningConfig& it = config.tuning;
  return std::ranges::any_of(std::array{it.offload_parameters, it.offload_optimizer, it.offload_activations},
                             [](const Auto<Offload>& offload) { return offload && offload->disk > 0; });
}

void report_useless_folder(const Config& config, const std::string& problem) {
  if (problem.empty()) return;
  if (insists_on_disk(config)) throw InputError("{}: {}", text_of(config.file), problem);
  log::warning("{} Unless every node has a disk, the plan does without any.", problem);
}

}  // namespace ballast
