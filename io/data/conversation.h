#pragma once

#include <vector>

#include "io/config/config.h"
#include "io/data/fields.h"
#include "io/data/message.h"

namespace ballast {

// A record in the one form that chat templates expect.
struct Conversation {
  Json messages;             // the `fields` of each Message
  Json tools;                // null if there are none
  std::vector<Marks> marks;  // for each message
};

Conversation read_conversation(Fields& record, const DatasetConfig& dataset, const Roles& roles, Account& account);

// Gives the conversation a system turn with `text`, unless it starts with one or `text` is empty.
void add_default_system(Conversation& conversation, const std::string& text);

inline bool holds_conversations(const DatasetConfig& dataset) {
  return dataset.type == DatasetConfig::Type::chat_template || dataset.type == DatasetConfig::Type::sharegpt;
}

// Only its records tell whether preference data with no type holds conversations. It may, if there is a template.
bool may_hold_conversations(const DatasetConfig& dataset, const DataConfig& data, const fs::path& model_folder);

}  // namespace ballast
