#include "slurm/lists.h"

#include "tests/fuzz/fuzz.h"

// The first letter says whether hosts, counts or a time follow.
void ballast::fuzz::try_input(std::string_view input) {
  if (input.empty()) return;
  const std::string_view list = input.substr(1);
  if (input[0] == 'h') {
    const std::vector<std::string> hosts = slurm::expand_hosts(list, "hosts");
    require(hosts.size() <= slurm::longest_list);
    for (const std::string& host : hosts) require(!host.empty() && host.find_first_of("[],") == std::string::npos);
  } else if (input[0] == 'c') {
    const std::vector<int> counts = slurm::expand_counts(list, "counts");
    require(slurm::expand_counts(slurm::compress_counts(counts), "counts") == counts);
  } else {
    require(slurm::seconds_in(list).value_or(0) >= 0);
  }
}
