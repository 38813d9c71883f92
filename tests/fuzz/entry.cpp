#include "tests/fuzz/fuzz.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chose the name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    ballast::fuzz::try_input({reinterpret_cast<const char*>(data), size});
  } catch (const ballast::InputError& refusal) {
    ballast::fuzz::require(*refusal.what() != '\0');
  }
  return 0;
}
