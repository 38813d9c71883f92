#pragma once

#include <functional>
#include <string>
#include <vector>

#include "trainer/doctor/operands.h"
#include "trainer/kernels/kernels.h"

// The table of test cases for kernels. The tests, `ballast doctor` and the start of each run all use it to compare a
// back end with the reference.
namespace ballast::doctor {

// A large case is shared among threads, or spans tiles and blocks. A real one has the sizes of a real job, which take
// a GPU's other launch shapes and cuBLAS's other kernels.
enum class Size { small, large, real };

// The length of the longest samples in the real cases of attention.
constexpr int32_t long_sample_tokens = 512;

// Makes operands and calls a kernel on them. It knows no back end, and no expected value.
struct Case {
  std::string name;
  Size size;
  std::function<void(Kernels&, Operands&)> run;
  bool is_for_mixing = false;  // only some families call its kernels, or only generation does
};

std::vector<Case> kernel_cases();
std::vector<Case> mixing_cases();  // the cases of `kernel_cases` that have `is_for_mixing`

}  // namespace ballast::doctor
