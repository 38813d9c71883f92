#pragma once

#include <array>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "io/data/marks.h"
#include "io/data/roles.h"
#include "io/jinja/template.h"

namespace ballast {

// One turn of a record, in the form that chat templates expect. It has a `role` in lower case and a `content`, which
// is a string unless it is a tool's structured result. It has no null member. Its `tool_calls`, if any, is a list that
// isn't empty, in which each call has a name, and its arguments as an object.
struct Message {
  Json fields;
  Marks marks;
};

Message read_message(Json source, const DatasetConfig& dataset, const Roles& roles, Account& account);

// Whether a message's field holds its marks, and so is no text.
bool holds_marks(std::string_view field, const DatasetConfig& dataset);

// A table gives each object the members of all the others, as nulls. This takes them out again, at any depth.
void remove_null_members(Json& value, Account& account);

// Returns the key that the data set's `setting` names. For ShareGPT data with that setting at its default, the first of
// ShareGPT's `own` keys that the object has is used instead.
std::string key_in(const Json& object, const DatasetConfig& dataset, std::string DatasetConfig::* setting,
                   std::initializer_list<const char*> own);

// A call's name and arguments are under `function`, or in the call itself.
inline Json& function_of(Json& call) { return call.contains("function") ? call["function"] : call; }

constexpr std::array reasoning_fields = {"reasoning_content", "reasoning", "thinking"};
constexpr std::string_view think_open = "<think>";
constexpr std::string_view think_close = "</think>";

// Splits a text at each <think> and </think>, where some templates cut it. Blank stretches aren't listed.
std::vector<jinja::Span> stretches_of(std::string_view text);

}  // namespace ballast
