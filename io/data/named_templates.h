#pragma once

#include <string>
#include <string_view>

namespace ballast {

// Jinja that gives the same text as the chat template that Axolotl has under this name. Refuses an unknown name.
std::string named_template(std::string_view name);

}  // namespace ballast
