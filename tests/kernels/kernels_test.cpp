// Holds every back end to the reference, on every case.
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cstdlib>
#include <limits>

#include "tests/kernels/host_gpu.h"
#include "trainer/device/gpus.h"
#include "trainer/doctor/checks.h"
#include "trainer/kernels/aten.h"
#include "trainer/kernels/cpu_kernels.h"
#include "trainer/kernels/reference.h"
#include "trainer/kernels/vector_math.h"

namespace ballast::test {
namespace {

using namespace doctor;

struct BackEnd {
  std::string name;
  // Runs a case, and waits for its results. With `reordered` it shares the work out in another way, if it can.
  std::function<void(const Case&, Operands&, bool reordered)> run;
  Tolerance tolerance;
};

std::vector<BackEnd> host_back_ends(NumberType type) {
  std::vector<BackEnd> all;
  for (const int64_t target : vector::instruction_sets()) {
    all.push_back({hwy::TargetName(target), [target](const Case& test, Operands& operands, bool reordered) {
                     hwy::SetSupportedTargetsForTest(target);
                     aten::set_thread_count(reordered ? 3 : 1);
                     CpuKernels kernels;
                     test.run(kernels, operands);
                     aten::set_thread_count(1);
                     hwy::SetSupportedTargetsForTest(0);
                   }});
  }
  for (const int capability : {70, 80}) {
    all.push_back({fmt::format("the host, as sm_{}", capability),
                   [capability](const Case& test, Operands& operands, bool reordered) {
                     test.run(*gpu_kernels_on_host(capability, reordered), operands);
                   },
                   Tolerance::of_gpu(type)});
  }
  return all;
}

// With `deterministic`, any GPU takes the V100's attention operator, whose bits don't vary from run to run.
std::vector<BackEnd> cuda_back_ends(NumberType type, bool deterministic) {
  const Processor* processor = processor_of(visible_gpus().front());
  if (type == NumberType::bf16 && !processor->has_bf16()) return {};
  const auto device = std::make_shared<TestDevice>(DeviceSetup{DeviceKind::cuda, {processor}, 0, false, deterministic});
  const auto run = [device](const Case& test, Operands& operands, bool) { test.run(device->kernels(), operands); };
  return {{processor->name, run, Tolerance::of_gpu(type)}};
}

class KernelTest : public testing::TestWithParam<NumberType> {
 protected:
  KernelTest() { aten::set_thread_count(1); }

  static bool on_cuda() { return std::getenv("BALLAST_TEST_CUDA") != nullptr; }
  static std::vector<BackEnd> back_ends(bool deterministic) {
    return on_cuda() ? cuda_back_ends(GetParam(), deterministic) : host_back_ends(GetParam());
  }

  static Operands expected_of(const Case& test, bool strided, std::optional<Poison> poison = {}) {
    Operands operands(GetParam(), strided, poison);
    test.run(reference_kernels(), operands);
    return operands;
  }

  static Operands found_by(const BackEnd& back_end, bool reordered, const Case& test, bool strided,
                           std::optional<Poison> poison = {}) {
    Operands operands(GetParam(), strided, poison);
    back_end.run(test, operands, reordered);
    return operands;
  }

  static void expect_reference_values(bool deterministic) {
    const std::vector<BackEnd> tested = back_ends(deterministic);
    if (tested.empty()) GTEST_SKIP() << "this GPU has no such type";
    for (const Case& test : kernel_cases()) {
      for (const bool strided : {false, true}) {
        const Operands expected = expected_of(test, strided);
        for (const BackEnd& back_end : tested) {
          SCOPED_TRACE(fmt::format("{}, {}, on {}", test.name, strided ? "strided" : "dense", back_end.name));
          const Operands found = found_by(back_end, false, test, strided);
          EXPECT_EQ(found.difference_in_values(expected, back_end.tolerance), "");
          EXPECT_EQ(deterministic ? found_by(back_end, true, test, strided).difference_in_bits(found) : "", "");
        }
      }
    }
  }
};

TEST_P(KernelTest, MatchesTheReferenceWithTheSameBitsInAnyOrder) {
  expect_reference_values(true);
  if (on_cuda()) expect_reference_values(false);
}

// The loss scale, and the check before a checkpoint, depend on it.
TEST_P(KernelTest, PassesOnNumbersThatAreNotFinite) {
  using Limits = std::numeric_limits<float>;
  const std::vector<BackEnd> tested = back_ends(false);
  for (const Case& test : kernel_cases()) {
    const int inputs = test.size == Size::small ? expected_of(test, true).input_count() : 0;
    for (int input = 0; input < inputs; ++input) {
      for (const float value : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
        const Operands expected = expected_of(test, true, Poison{input, value});
        for (const BackEnd& back_end : tested)
          EXPECT_EQ(found_by(back_end, false, test, true, Poison{input, value}).difference_in_finiteness(expected), "")
              << test.name << ", with " << value << " in input " << input << ", on " << back_end.name;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Types, KernelTest, testing::Values(NumberType::fp32, NumberType::bf16, NumberType::fp16),
                         [](const auto& test) { return std::string(name_of(test.param)); });

}  // namespace
}  // namespace ballast::test
