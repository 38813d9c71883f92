#include "io/data/fields.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/data/white_space.h"
#include "io/error.h"
#include "io/spelling.h"

namespace ballast {
namespace {

std::string suggestion_for(std::string_view name, const Json& object) {
  constexpr size_t most_edits = 2;
  for (size_t edits = 1; edits <= most_edits; ++edits) {
    for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
      if (key.size() <= name.size() + edits && edit_distance(key, name) <= edits) {
        return fmt::format("Did you mean `{}`?", key);
      }
    }
  }
  return fmt::format("Name one that the first has ({}), or remove the setting.", keys_of(object));
}

}  // namespace

Json* Fields::take(std::string_view name) {
  auto found = record_.find(name);
  if (found == record_.end()) {
    const std::string sought = trimmed_lower_case(name);
    found = record_.begin();
    while (found != record_.end() && trimmed_lower_case(found.key()) != sought) ++found;
    if (found == record_.end()) return nullptr;
    if (!account_.corrects(fmt::format("take the field `{}` for `{}`", found.key(), name))) return nullptr;
  }
  taken_.push_back(&*found);
  return &*found;
}

Json& Fields::take_required(std::string_view name, std::string_view remedy) {
  if (Json* field = take(name)) return *field;
  throw InputError("the record has no `{}`, only {}. {}", name, keys_of(record_), remedy);
}

Json* Fields::take_named(std::string_view setting, std::string_view name, std::string_view usual) {
  if (name.empty() || name == usual) return take(usual);
  Json* field = take(name);
  if (field != nullptr) {
    account_.find(setting);
  } else {
    seek_field(record_, "record", setting, name, account_);
  }
  return field;
}

void Fields::report_others() const {
  for (const auto& [key, value] : record_.get_ref<const Json::object_t&>()) {
    if (std::ranges::find(taken_, &value) == taken_.end() && holds_something(value)) {
      account_.remark(fmt::format("The data set's type leaves out the field `{:.40}`", key));
    }
  }
}

void seek_field(const Json& object, std::string_view kind, std::string_view setting, std::string_view name,
                Account& account) {
  if (object.contains(name)) {
    account.find(setting);
  } else {
    account.miss(setting, fmt::format("{} is `{}`, and no {} has such a field. {}", setting, name, kind,
                                      suggestion_for(name, object)));
  }
}

bool holds_something(const Json& value) {
  if (value.is_string()) return !is_blank(value.get_ref<const std::string&>());
  return value.is_structured() ? std::ranges::any_of(value, holds_something) : !value.is_null();
}

void unpack(Json& value, std::string_view name) {
  if (!value.is_string()) return;
  const auto& text = value.get_ref<const std::string&>();
  value = text.empty() ? Json() : parse_record_json(text, name);
}

void keep_digits(Json& value, Account& account) {
  if (value.is_structured()) {
    for (Json& item : value) keep_digits(item, account);
  } else if (value.is_binary() && !account.corrects("keep all the digits of a long integer")) {
    value = Json::parse(written(value));
  }
}

std::string text_in(Json& field, std::string_view key, Account& account) {
  keep_digits(field, account);
  if (field.is_string()) return std::move(field.get_ref<std::string&>());
  if (field.is_null()) return "";
  if (field.is_number() || field.is_binary()) return written(field);
  throw InputError("`{}` is of type {}. Make it a string.", key, field.type_name());
}

std::string keys_of(const Json& object) {
  std::string keys;
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
    if (keys.size() > 200) return keys + " and more";
    keys += fmt::format("{}`{:.40}`", keys.empty() ? "" : ", ", key);
  }
  return keys.empty() ? "empty braces" : keys;
}

}  // namespace ballast
