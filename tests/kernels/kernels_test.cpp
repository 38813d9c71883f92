// Holds every back end to the reference, on every case.
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <limits>

#include "tests/kernels/cases.h"
#include "tests/kernels/reference.h"
#include "trainer/kernels/aten.h"
#include "trainer/kernels/cpu_kernels.h"
#include "trainer/kernels/vector_math.h"

namespace ballast::test {
namespace {

// Another back end needs only an entry in `back_ends`.
struct BackEnd {
  std::string name;
  // Runs a case, and waits until the host can read the results.
  std::function<void(const Case&, Operands&, int threads)> run;
  std::pmr::memory_resource* memory = std::pmr::get_default_resource();
};

std::vector<BackEnd> back_ends() {
  std::vector<BackEnd> all;
  for (const int64_t target : vector::instruction_sets()) {
    all.push_back({hwy::TargetName(target), [target](const Case& test, Operands& operands, int threads) {
                     hwy::SetSupportedTargetsForTest(target);
                     aten::set_thread_count(threads);
                     CpuKernels kernels;
                     test.run(kernels, operands);
                     aten::set_thread_count(1);
                     hwy::SetSupportedTargetsForTest(0);
                   }});
  }
  return all;
}

class KernelTest : public testing::TestWithParam<NumberType> {
 protected:
  KernelTest() { aten::set_thread_count(1); }

  static Operands expected_of(const Case& test, bool strided, std::optional<Poison> poison = {}) {
    Operands operands(GetParam(), strided, poison, std::pmr::get_default_resource());
    test.run(reference_kernels(), operands);
    return operands;
  }

  static Operands found_by(const BackEnd& back_end, int threads, const Case& test, bool strided,
                           std::optional<Poison> poison = {}) {
    Operands operands(GetParam(), strided, poison, back_end.memory);
    back_end.run(test, operands, threads);
    return operands;
  }
};

TEST_P(KernelTest, MatchesTheReferenceWithTheSameBitsOnAnyNumberOfThreads) {
  ASSERT_FALSE(back_ends().empty());
  for (const Case& test : kernel_cases()) {
    for (const bool strided : {false, true}) {
      const Operands expected = expected_of(test, strided);
      for (const BackEnd& back_end : back_ends()) {
        const std::string place = fmt::format("{}, {}, on {}", test.name, strided ? "strided" : "dense", back_end.name);
        const Operands found = found_by(back_end, 1, test, strided);
        EXPECT_EQ(found.difference_in_values(expected), "") << place;
        EXPECT_EQ(found_by(back_end, 3, test, strided).difference_in_bits(found), "") << place;
      }
    }
  }
}

// The loss scale, and the check before a checkpoint, depend on it.
TEST_P(KernelTest, PassesOnNumbersThatAreNotFinite) {
  using Limits = std::numeric_limits<float>;
  const std::vector<BackEnd> tested = back_ends();
  for (const Case& test : kernel_cases()) {
    const int inputs = test.size == Size::small ? expected_of(test, true).input_count() : 0;
    for (int input = 0; input < inputs; ++input) {
      for (const float value : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
        const Operands expected = expected_of(test, true, Poison{input, value});
        for (const BackEnd& back_end : tested)
          EXPECT_EQ(found_by(back_end, 1, test, true, Poison{input, value}).difference_in_finiteness(expected), "")
              << test.name << ", with " << value << " in input " << input << ", on " << back_end.name;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Types, KernelTest, testing::Values(NumberType::fp32, NumberType::bf16, NumberType::fp16),
                         [](const auto& test) { return std::string(name_of(test.param)); });

}  // namespace
}  // namespace ballast::test
