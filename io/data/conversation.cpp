#include "io/data/conversation.h"

#include <deque>

#include "io/error.h"

namespace ballast {
namespace {

// Mistral's templates insist on ids of nine characters. A result with none answers the oldest call that is waiting.
void supply_call_ids(Json& messages) {
  std::deque<Json> waiting;
  int supplied = 0;
  for (Json& message : messages) {
    if (message.contains("tool_calls")) {
      waiting.clear();
      for (Json& call : message["tool_calls"]) {
        if (!call.contains("function")) continue;  // some templates write out the whole of such a call
        if (!call.contains("id") || call["id"].is_null()) call["id"] = fmt::format("call{:05}", ++supplied);
        waiting.push_back(call["id"]);
      }
    } else if (message["role"] == "tool" && !waiting.empty()) {
      if (!message.contains("tool_call_id")) message["tool_call_id"] = waiting.front();
      waiting.pop_front();
    }
  }
}

bool starts_with_system(const Conversation& conversation) {
  return !conversation.messages.empty() && conversation.messages[0]["role"] == "system";
}

// A record may keep its system prompt apart from its turns.
void add_system_field(Fields& record, const DatasetConfig& dataset, Conversation& conversation, Account& account) {
  const Json* system = record.take_named("field_system", dataset.field_system, "system");
  if (system == nullptr || system->is_null() || *system == Json("") || conversation.messages.empty()) return;
  if (starts_with_system(conversation)) {
    if (*system != conversation.messages[0]["content"]) {
      account.remark("A system turn takes the place of the record's system field");
    }
    return;
  }
  if (dataset.type != DatasetConfig::Type::sharegpt && !account.corrects("make the system field the first turn"))
    return;
  if (!system->is_string()) throw InputError("the system field is of type {}. Make it a string.", system->type_name());
  add_default_system(conversation, *system);
}

Json read_tools(Fields& record, const DatasetConfig& dataset, Account& account) {
  Json* field = record.take_named("field_tools", dataset.field_tools, "tools");
  if (field == nullptr) return nullptr;
  Json tools = std::move(*field);
  remove_null_members(tools, account);
  unpack(tools, dataset.field_tools);
  if (!tools.is_null() && !tools.is_array()) {
    throw InputError("`{}` is of type {}. Make it a list.", dataset.field_tools, tools.type_name());
  }
  for (Json& tool : tools) unpack(tool, dataset.field_tools);
  return tools;
}

}  // namespace

bool may_hold_conversations(const DatasetConfig& dataset, const DataConfig& data, const fs::path& model_folder) {
  if (!data.preference || dataset.type != DatasetConfig::Type::pretokenized) return holds_conversations(dataset);
  return has_chat_template(model_folder) || !template_for(dataset, data, model_folder).text.empty();
}

void add_default_system(Conversation& conversation, const std::string& text) {
  if (text.empty() || starts_with_system(conversation)) return;
  conversation.messages.insert(conversation.messages.begin(), Json{{"role", "system"}, {"content", text}});
  conversation.marks.emplace(conversation.marks.begin());
}

Conversation read_conversation(Fields& record, const DatasetConfig& dataset, const Roles& roles, Account& account) {
  const std::string key = key_in(record.record(), dataset, &DatasetConfig::field_messages, {"conversations"});
  Json& turns = record.take_required(key, "Set field_messages to the key of its list of messages.");
  unpack(turns, key);
  if (!turns.is_array()) throw InputError("`{}` is of type {}. Make it a list of messages.", key, turns.type_name());
  Conversation conversation{.messages = Json::array()};
  for (Json& turn : turns) {
    try {
      Message message = read_message(std::move(turn), dataset, roles, account);
      conversation.messages.push_back(std::move(message.fields));
      conversation.marks.push_back(std::move(message.marks));
    } catch (const InputError& error) {
      throw InputError("message {}: {}", conversation.messages.size() + 1, error.what());
    }
  }
  roles.seek_trained(conversation.messages, account);
  supply_call_ids(conversation.messages);
  add_system_field(record, dataset, conversation, account);
  if (dataset.drop_system_message.value_or(false) && starts_with_system(conversation)) {
    account.remark("drop_system_message leaves out the system turn");
    conversation.messages.erase(0);
    conversation.marks.erase(conversation.marks.begin());
  }
  conversation.tools = read_tools(record, dataset, account);
  keep_digits(conversation.messages, account);
  keep_digits(conversation.tools, account);
  return conversation;
}

}  // namespace ballast
