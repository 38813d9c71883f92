#include "slurm/lists.h"

#include <fmt/ranges.h>

#include <random>

#include "io/error.h"
#include "tests/support/support.h"

namespace ballast::slurm {
namespace {

TEST(Lists, AMutatedListIsRefusedOrGivesPlainNames) {
  constexpr std::string_view letters = "[],-019a";
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed): a failure must be repeatable
  int accepted = 0;
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string list = "a,b[01,3-4]-ib,r[1-2]n[8-10]";
    for (auto edits = 1 + random() % 3; edits > 0; --edits) {
      const size_t at = random() % list.size();
      const size_t removed = random() % 2;
      list.replace(at, removed, 1, letters[random() % letters.size()]);
    }
    std::vector<std::string> hosts;
    try {
      hosts = expand_hosts(list, "HOSTS");
    } catch (const InputError& error) {
      ASSERT_THAT(error.what(), testing::StartsWith("HOSTS: "));
      ++refused;
      continue;
    }
    ++accepted;
    const std::string written_out = fmt::format("{}", fmt::join(hosts, ","));
    ASSERT_EQ(written_out.find_first_of("[]"), std::string::npos) << list;
    ASSERT_EQ(expand_hosts(written_out, ""), hosts) << list;
  }
  EXPECT_GT(accepted, 300);
  EXPECT_GT(refused, 300);
}

}  // namespace
}  // namespace ballast::slurm
