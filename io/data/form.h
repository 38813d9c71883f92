#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ballast {

// A text with fields in braces, as for Python's str.format.
class Form {
 public:
  // `key` names the text in the InputError for any braces that hold none of the `fields`.
  Form(std::string_view key, std::string_view text, const std::vector<std::string_view>& fields);

  std::string filled(std::initializer_list<std::string_view> values) const;  // in the order of the fields
  bool uses(size_t field) const;

 private:
  struct Part {
    std::string text;
    std::optional<size_t> field;  // the one that follows it
  };

  std::vector<Part> parts_{1};
};

// A setting's text, or its default if it is empty.
inline std::string either(const std::string& setting, const std::string& fallback) {
  return setting.empty() ? fallback : setting;
}

}  // namespace ballast
