#pragma once

#include <algorithm>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "trainer/kernels/forwarding.h"

// Implementations of Kernels that wrap or stand in for others. Their base, Forwarding, turns each kernel's call into a
// call of `forward`, with the kernel's name, its member pointer and its operands.
namespace ballast {

using KernelNames = std::set<std::string, std::less<>>;

// Runs the kernels named in `replaced` on `substitutes`, and all others on `usual`.
class SubstitutedKernels final : public Forwarding<SubstitutedKernels> {
 public:
  SubstitutedKernels(Kernels& usual, Kernels& substitutes, KernelNames replaced)
      : usual_(usual), substitutes_(substitutes), replaced_(std::move(replaced)) {}

  void forward(std::string_view name, auto kernel, const auto&... operands) {
    ((replaced_.contains(name) ? substitutes_ : usual_).*kernel)(operands...);
  }

 private:
  Kernels& usual_;
  Kernels& substitutes_;
  KernelNames replaced_;
};

// Computes nothing, and notes which kernels were called.
class NotedKernels final : public Forwarding<NotedKernels> {
 public:
  void forward(std::string_view name, auto /*kernel*/, const auto&... /*operands*/) { called.emplace(name); }

  KernelNames called;
};

// Copies operands from their own memory, their home, to memory that some kernels can reach, and back. Either of the two
// may be the host's or a device's. Each call waits until its copy is done.
class Ferry {
 public:
  virtual ~Ferry() = default;

  virtual Bytes carry_over(ConstBytes home) = 0;
  virtual void carry_back(ConstBytes copy, Bytes home) = 0;
  virtual void discard_copies() = 0;
};

// Runs the kernels of `target` on operands that `target` can't reach, by way of copies. Operands that overlap, as
// columns of one matrix do, share a copy.
class FerriedKernels final : public Forwarding<FerriedKernels> {
 public:
  FerriedKernels(Kernels& target, Ferry& ferry) : target_(target), ferry_(ferry) {}

  void forward(std::string_view /*name*/, auto kernel, const auto&... operands) {
    carry_over({access_of(operands).bytes...});
    (target_.*kernel)(moved(operands)...);
    for (const Access& access : {access_of(operands)...})
      if (access.writes && !access.bytes.empty())
        ferry_.carry_back(copy_of(access.bytes), {const_cast<std::byte*>(access.bytes.data()), access.bytes.size()});
  }

 private:
  struct Copy {
    ConstBytes home;
    Bytes there;
  };

  void carry_over(std::vector<ConstBytes> operands) {
    copies_.clear();
    ferry_.discard_copies();
    std::erase_if(operands, [](ConstBytes operand) { return operand.empty(); });
    std::ranges::sort(operands, {}, &ConstBytes::data);
    for (const ConstBytes operand : operands) {
      if (copies_.empty() || operand.data() >= end_of(copies_.back().home)) copies_.push_back({operand});
      ConstBytes& home = copies_.back().home;
      home = {home.data(), std::max(end_of(home), end_of(operand))};
    }
    for (Copy& copy : copies_) copy.there = ferry_.carry_over(copy.home);
  }

  static const std::byte* end_of(ConstBytes bytes) { return bytes.data() + bytes.size(); }

  Bytes copy_of(ConstBytes home) const {
    if (home.empty()) return {};
    const Copy& copy = *std::ranges::find_if(copies_, [&](const Copy& it) { return home.data() < end_of(it.home); });
    return slice(copy.there, home.data() - copy.home.data(), std::ssize(home));
  }

  template <typename T>
  std::span<T> moved(std::span<T> operand) {
    return as_span<T>(copy_of(std::as_bytes(operand)));
  }
  template <typename Byte>
  MatrixView<Byte> moved(MatrixView<Byte> operand) {
    operand.data = copy_of(operand.bytes()).data();
    return operand;
  }
  template <typename Setting>
  Setting moved(const Setting& setting) {
    return setting;
  }

  Kernels& target_;
  Ferry& ferry_;
  std::vector<Copy> copies_;  // in the order of their addresses at home
};

}  // namespace ballast
