#include "io/data/form.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "io/error.h"

namespace ballast {

Form::Form(std::string_view key, std::string_view text, const std::vector<std::string_view>& fields) {
  while (!text.empty()) {
    if (text.starts_with("{{") || text.starts_with("}}")) {
      parts_.back().text += text.front();
      text.remove_prefix(2);
    } else if (text.starts_with('{') || text.starts_with('}')) {
      const auto field = std::ranges::find_if(
          fields, [&](std::string_view name) { return text.starts_with(fmt::format("{{{}}}", name)); });
      if (field == fields.end()) {
        throw InputError("the `{}` in a data set's `type` has {:?}. It may use {{{}}}; write other braces twice.", key,
                         text.substr(0, std::min<size_t>(text.find('}'), 40) + 1), fmt::join(fields, "} and {"));
      }
      parts_.back().field = field - fields.begin();
      parts_.emplace_back();
      text.remove_prefix(field->size() + 2);
    } else {
      parts_.back().text += text.front();
      text.remove_prefix(1);
    }
  }
}

std::string Form::filled(std::initializer_list<std::string_view> values) const {
  std::string text;
  for (const Part& part : parts_) {
    text += part.text;
    if (part.field) text += std::data(values)[*part.field];
  }
  return text;
}

bool Form::uses(size_t field) const {
  return std::ranges::any_of(parts_, [&](const Part& part) { return part.field == field; });
}

}  // namespace ballast
