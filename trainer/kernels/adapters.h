#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <tuple>

#include "trainer/kernels/forwarding.h"

// Kernels that are made of other kernels.
namespace ballast {

using KernelNames = std::set<std::string, std::less<>>;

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

// Carries operands between the host and a device, in either direction. Its calls wait until they are done.
class Ferry {
 public:
  virtual ~Ferry() = default;

  virtual Bytes carry_over(ConstBytes home) = 0;
  virtual void carry_back(ConstBytes copy, Bytes home) = 0;
  virtual void discard_copies() = 0;
};

// Runs kernels on operands that they can't reach, by way of copies. Two operands may be the same, but not overlap.
class FerriedKernels final : public Forwarding<FerriedKernels> {
 public:
  FerriedKernels(Kernels& target, Ferry& ferry) : target_(target), ferry_(ferry) {}

  void forward(std::string_view /*name*/, auto kernel, const auto&... operands) {
    copies_.clear();
    ferry_.discard_copies();
    (target_.*kernel)(moved(operands)...);
    for (const Access& access : {access_of(operands)...})
      if (access.writes && !access.bytes.empty())
        ferry_.carry_back(copy_of(access.bytes), {const_cast<std::byte*>(access.bytes.data()), access.bytes.size()});
  }

 private:
  Bytes copy_of(ConstBytes home) {
    if (home.empty()) return {};
    Bytes& copy = copies_[{home.data(), home.size()}];
    if (copy.empty()) copy = ferry_.carry_over(home);
    return copy;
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
  std::map<std::pair<const std::byte*, size_t>, Bytes> copies_;
};

}  // namespace ballast
