#include "trainer/doctor/checks.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "io/log.h"
#include "trainer/kernels/aten.h"
#include "trainer/kernels/reference.h"

namespace ballast::doctor {
namespace {

// A healthy kernel that was taken for a broken one would slow the job a hundredfold, so the tests' bound is too tight.
constexpr double healthy_error = 1e-4;

std::string fault_of(const Case& test, Kernels& kernels, NumberType type) {
  Operands expected(type, false);
  test.run(reference_kernels(), expected);
  try {
    Operands found(type, false);
    test.run(kernels, found);
    return found.difference_in_values(expected, {healthy_error, healthy_error + Tolerance::of_gpu(type).attention});
  } catch (const std::exception& error) {
    const std::string message = error.what();
    return message.substr(0, message.find('\n'));  // LibTorch adds a stack trace
  }
}

DeviceSetup for_checking(DeviceSetup setup) {
  setup.hardware.device_capacity = std::numeric_limits<int64_t>::max();  // it is gone before the job's own is made
  return setup;
}

}  // namespace

TestDevice::TestDevice(const DeviceSetup& setup, Size largest)
    : device_(make_device(for_checking(setup))),
      copies_(list_.add("operands", Place::device, int64_t{largest == Size::large ? 32 : 4} << 20)),
      memory_(*device_, list_, list_.add("staging", Place::pinned, staging_bytes)),
      ferried_(device_->kernels(Stream::compute), *this) {}

Bytes TestDevice::carry_over(ConstBytes home) {
  const Bytes copy = slice(memory_[copies_], used_, std::ssize(home));
  used_ += round_up(std::ssize(home), buffer_alignment);
  memory_.write(home, copy);
  return copy;
}

KernelCheck check_kernels(DeviceSetup setup, NumberType type, Size largest) {
  setup.tf32 = false;
  TestDevice device(setup, largest);
  KernelCheck check;
  for (const Case& test : kernel_cases()) {
    if (test.size > largest) continue;
    ++check.cases;
    const std::string fault = fault_of(test, device.kernels(), type);
    if (fault.empty()) continue;
    NotedKernels noted;
    Operands unused(type, false);
    test.run(noted, unused);
    check.failed.merge(noted.called);
    if (check.first_fault.empty()) check.first_fault = test.name + ": " + fault;
  }
  return check;
}

std::unique_ptr<Device> make_checked_device(const World& world, DeviceSetup setup, NumberType type) {
  aten::set_thread_count(setup.hardware.threads);
  KernelCheck own;
  world.agree([&] { own = check_kernels(setup, type, Size::small); });
  const std::vector<std::string> faults = world.gather_to_first(
      own.failed.empty() ? "" : fmt::format("{} ({})", fmt::join(own.failed, ", "), own.first_fault));
  for (auto fault = faults.begin(); fault != faults.end(); ++fault) {
    if (fault->empty() || std::find(faults.begin(), fault, *fault) != fault) continue;
    log::warning(
        "On {} of the ranks, from rank {}, these kernels failed their check: {}. The reference runs in their "
        "place, far more slowly and in host memory that isn't planned. Please report this, with the output of "
        "`ballast doctor`.",
        std::ranges::count(faults, *fault), fault - faults.begin(), *fault);
  }
  setup.distrusted = own.failed;
  std::unique_ptr<Device> device;
  world.agree([&] { device = make_device(setup); });
  return device;
}

void check_collectives(const World& world, Communicator& ranks, Device& device, Memory& memory, Bytes probe) {
  const int index = ranks.group().index;
  const int size = ranks.group().size;
  std::string wrong;
  for (const bool equal : {true, false}) {
    std::vector<int64_t> edges{0};
    for (int rank = 0; rank < size; ++rank) edges.push_back(edges.back() + (equal ? 2 : (rank + 2) % 3));
    const auto whole = slice(as_span<float>(probe), 0, edges.back());
    // Element i starts as (i % 7 + 1) * (the rank's place % 16 + 1). Sums of such small whole numbers are exact.
    const auto check = [&](const char* name, const auto& collective, int64_t first, int64_t end,
                           const auto& factor_at) {
      std::vector<float> values(whole.size());
      const auto own_value = [](int64_t at, int64_t factor) { return static_cast<float>((at % 7 + 1) * factor); };
      for (int64_t at = 0; at < std::ssize(values); ++at) values[at] = own_value(at, index % 16 + 1);
      memory.write(std::as_bytes(std::span(values)), std::as_writable_bytes(whole));
      collective();
      device.synchronize(device.record(Stream::network));
      memory.read(std::as_bytes(whole), std::as_writable_bytes(std::span(values)));
      for (int64_t at = first; at < end; ++at)
        if (values[at] != own_value(at, factor_at(at))) wrong = name;
    };
    int64_t total = 0;
    for (int rank = 0; rank < size; ++rank) total += rank % 16 + 1;
    const auto summed = [&](int64_t) { return total; };
    const auto owners = [&](int64_t at) { return (std::ranges::upper_bound(edges, at) - edges.begin() - 1) % 16 + 1; };
    std::vector<int64_t> byte_edges = edges;
    for (int64_t& edge : byte_edges) edge *= sizeof(float);
    check("gather", [&] { ranks.gather(std::as_writable_bytes(whole), byte_edges); }, 0, edges.back(), owners);
    check("reduction", [&] { ranks.reduce(whole, edges); }, edges[index], edges[index + 1], summed);
    check("all-reduce", [&] { ranks.all_reduce(whole); }, 0, edges.back(), summed);
  }
  world.agree([&] {
    if (!wrong.empty())
      throw Failure("A test {} gave wrong numbers, so the network or its library is faulty. Leave this host out.",
                    wrong);
  });
}

}  // namespace ballast::doctor
