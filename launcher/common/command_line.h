#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/config/config.h"

namespace ballast {

struct Option {
  enum class Kind { flag, value, values };

  const char* names;  // "output,o"
  Kind kind;
  const char* value_name;
  const char* help;
};

constexpr Option fresh_option{"fresh", Option::Kind::flag, "", "move the run in output_dir aside, and start again"};
constexpr Option base_model_option{"base-model", Option::Kind::value, "MODEL",
                                   "where the base model is now, if it has moved"};
constexpr Option profile_option{"profile", Option::Kind::flag, "",
                                "time the first steps' phases, into profile.json and trace.json"};

// A command takes its operands, such as "MODEL DATA", and options. With "RUN...", it takes one or more.
struct Syntax {
  std::string_view name;
  std::string_view operand;
  std::string_view summary;
  std::string_view example;
  std::vector<Option> options;
};

// With the options that every command which reads a config takes.
Syntax config_syntax(std::string_view name, std::string_view summary, std::string_view example,
                     std::vector<Option> options);
Syntax train_syntax();
Syntax doctor_syntax();
Syntax eval_syntax();
Syntax generate_syntax();

std::string help_text(const Syntax& syntax);

class Arguments {
 public:
  // Throws InputError.
  Arguments(const Syntax& syntax, const std::vector<std::string>& words);

  const std::string& operand(size_t index = 0) const { return operands_.at(index); }
  const std::vector<std::string>& operands() const { return operands_; }
  bool has(const std::string& option) const { return values_.contains(option); }
  std::optional<std::string> text(const std::string& option) const;
  std::vector<std::string> texts(const std::string& option) const;  // of an option that may be repeated
  std::optional<int> count(const std::string& option) const;        // throws InputError unless it is 1 to 65536
  Auto<DeviceKind> device() const;
  ConfigSource config_source() const;

 private:
  std::vector<std::string> operands_;
  std::map<std::string, std::vector<std::string>> values_;
};

}  // namespace ballast
