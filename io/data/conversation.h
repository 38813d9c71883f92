#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "io/config/config.h"
#include "io/json.h"

namespace ballast {

// A record in the one form that chat templates expect. Each message has a `role` in lower case and a `content`, which
// is a string unless it is a tool's structured result. It has no null member. Its `tool_calls`, if any, is a list that
// isn't empty, in which each call has a name, and its arguments as an object.
struct Conversation {
  Json messages;
  Json tools;                      // null if there are none
  std::vector<size_t> unweighted;  // the messages that a ShareGPT record keeps out of training
};

Conversation read_conversation(Json record, const DatasetConfig& dataset);

// "Assistant " and "gpt" are "assistant"; "human" is "user". The data set's `roles` come first.
std::string standard_role(std::string_view role, const DatasetConfig& dataset);

inline bool holds_conversations(const DatasetConfig& dataset) {
  return dataset.type == DatasetConfig::Type::chat_template || dataset.type == DatasetConfig::Type::sharegpt;
}

// A call's name and arguments are under `function`, or in the call itself.
inline Json& function_of(Json& call) { return call.contains("function") ? call["function"] : call; }

}  // namespace ballast
