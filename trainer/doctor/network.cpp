#include "trainer/doctor/network.h"

#include <dlfcn.h>
#include <glob.h>
#include <strings.h>
#include <sys/resource.h>

#include <cstdlib>
#include <fstream>

#include "io/progress.h"

namespace ballast::doctor {
namespace {

std::vector<fs::path> matches(const fs::path& pattern) {
  glob_t found{};
  glob(pattern.c_str(), 0, nullptr, &found);
  std::vector<fs::path> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

bool is_set_to(const char* variable, const char* value) {
  const char* found = std::getenv(variable);
  return found != nullptr && strcasecmp(found, value) == 0;
}

}  // namespace

Fabric Fabric::of_this_host(const fs::path& root) {
  Fabric fabric;
  for (const fs::path& port : matches(root / "sys/class/infiniband/*/ports/*/state")) {
    std::string state;
    std::getline(std::ifstream(port), state);
    fabric.has_infiniband = fabric.has_infiniband || state.ends_with(" ACTIVE");
  }
  fabric.has_device_files = !matches(root / "dev/infiniband/uverbs*").empty();
  if (void* verbs = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NODELETE))
    fabric.has_verbs_library = dlclose(verbs) == 0;
  if (is_set_to("NCCL_IB_DISABLE", "1")) fabric.disabled_by = "NCCL_IB_DISABLE";
  if (is_set_to("NCCL_NET", "socket")) fabric.disabled_by = "NCCL_NET";
  if (rlimit limit{}; getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
    fabric.locked_memory_limit = format_bytes(static_cast<int64_t>(limit.rlim_cur));
  return fabric;
}

std::vector<std::string> Fabric::warnings() const {
  std::vector<std::string> found;
  if (!has_infiniband) return found;
  const std::string slow = "NCCL will use sockets on a host that has InfiniBand, because ";
  if (!disabled_by.empty()) found.push_back(slow + disabled_by + " says so. Unset it.");
  if (!has_verbs_library) found.push_back(slow + "libibverbs.so.1 can't be loaded. Install rdma-core.");
  if (!has_device_files) found.push_back(slow + "/dev/infiniband is missing. In a container, mount it.");
  if (!locked_memory_limit.empty())
    found.push_back("Locked memory is limited to " + locked_memory_limit +
                    ", and InfiniBand may need more. Use `ulimit -l unlimited`, and `srun --propagate=MEMLOCK`.");
  return found;
}

}  // namespace ballast::doctor
