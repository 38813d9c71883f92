#pragma once

#include <functional>
#include <string>
#include <vector>

#include "trainer/doctor/operands.h"
#include "trainer/kernels/kernels.h"

namespace ballast::doctor {

enum class Size { small, large };  // large enough to be shared among threads, or to span tiles and blocks

// Makes operands and calls a kernel on them. It knows no back end, and no expected value.
struct Case {
  std::string name;
  Size size;
  std::function<void(Kernels&, Operands&)> run;
};

std::vector<Case> kernel_cases();

}  // namespace ballast::doctor
