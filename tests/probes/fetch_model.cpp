// fetch_model NAME REVISION PART...: prints the folder for each of config, tokenizer, weights or adapter.

#include <cstdio>
#include <map>
#include <vector>

#include "io/error.h"
#include "io/hub/hub.h"

int main(int argc, char** argv) try {
  using namespace ballast;
  const std::vector<std::string> words(argv + 1, argv + argc);
  const std::map<std::string, hub::Parts> parts{
      {"config", hub::Parts::config}, {"tokenizer", hub::Parts::tokenizer}, {"weights", hub::Parts::weights}};
  for (size_t at = 2; at < words.size(); ++at) {
    const fs::path folder = words[at] == "adapter" ? hub::adapter_folder(words[0])
                                                   : hub::model_folder(words[0], words[1], parts.at(words[at]));
    fmt::println("{}", text_of(folder));
  }
  return 0;
} catch (const std::exception& error) {
  fmt::println(stderr, "{}", error.what());
  return static_cast<int>(ballast::exit_status_of(error));
}
