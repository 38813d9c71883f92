#include "io/data/conversation.h"

#include <algorithm>
#include <deque>

#include "io/data/encoder.h"
#include "io/error.h"

namespace ballast {
namespace {

// Tables store nested values as JSON in a string.
void unpack(Json& value, std::string_view name) {
  if (!value.is_string()) return;
  const auto& text = value.get_ref<const std::string&>();
  value = text.empty() ? Json() : parse_json(text, name);
}

Json* find_any(Json& object, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (const auto found = object.find(key); found != object.end() && !found->is_null()) return &*found;
  }
  return nullptr;
}

void append_text(Json& to, const Json* text, std::string_view type) {
  if (text == nullptr || !text->is_string()) {
    throw InputError("a content part of type `{}` has no text. Put a string under `text`.", type);
  }
  if (!to.is_string()) to = "";
  to.get_ref<std::string&>() += text->get_ref<const std::string&>();
}

// Moves typed parts to where templates look for them: content, reasoning_content and tool_calls.
void flatten_parts(Json& message) {
  Json parts = std::exchange(message["content"], "");
  for (Json& part : parts) {
    if (!part.contains("type") || !part["type"].is_string()) {
      throw InputError("a content part has no `type`. Make the content a string, or a list of typed parts.");
    }
    const std::string type = part["type"];
    Json* value = find_any(part, {"text", "value", "content", type.c_str()});
    if (type == "text") {
      append_text(message["content"], value, type);
    } else if (type == "reasoning" || type == "thinking") {
      append_text(message["reasoning_content"], value, type);
    } else if (type == "tool_call" && value != nullptr) {
      unpack(*value, "a tool_call part");
      Json& calls = message["tool_calls"];
      if (!calls.is_array()) calls = Json::array();
      calls.push_back(value->contains("function") ? *value : Json{{"type", "function"}, {"function", *value}});
    } else {
      throw InputError("content of type `{:.40}` isn't supported, only text, reasoning and tool_call. Remove it.",
                       type);
    }
  }
}

void standardise_calls(Json& calls) {
  if (!calls.is_array()) throw InputError("`tool_calls` is of type {}. Make it a list.", calls.type_name());
  for (Json& call : calls) {
    Json& function = function_of(call);
    if (!function.contains("name") || !function["name"].is_string()) {
      throw InputError("a tool call has no name. Give it a `function` with `name` and `arguments`.");
    }
    // Left as a string, most templates would quote it once more.
    Json& arguments = function["arguments"];
    unpack(arguments, "a tool call's arguments");
    if (arguments.is_null()) arguments = Json::object();
  }
}

void standardise_content(Json& message) {
  const bool from_tool = message["role"] == "tool" || message["role"] == "ipython";
  const Json& content = message["content"];
  if (content.is_array() &&
      (!from_tool || (!content.empty() && content[0].contains("type") && content[0]["type"] == "text"))) {
    flatten_parts(message);
  } else if (!content.is_string() && !from_tool) {
    throw InputError("the content is of type {}. Make it a string.", content.type_name());
  }
}

// The key that the config names, unless it names none and a ShareGPT record has one of its `own`.
std::string key_in(const Json& object, const DatasetConfig& dataset, std::string DatasetConfig::* setting,
                   std::initializer_list<const char*> own) {
  static const DatasetConfig defaults;
  const std::string& configured = dataset.*setting;
  if (dataset.type != DatasetConfig::Type::sharegpt || configured != defaults.*setting) return configured;
  for (const char* key : own) {
    if (object.contains(key) && !object[key].is_null()) return key;
  }
  return object.contains(configured) ? configured : *own.begin();
}

Json read_message(Json source, const DatasetConfig& dataset) {
  if (!source.is_object()) throw InputError("it is of type {}. Make it an object.", source.type_name());
  const std::string role_key = key_in(source, dataset, &DatasetConfig::message_field_role, {"from"});
  const std::string content_key = key_in(source, dataset, &DatasetConfig::message_field_content, {"value", "text"});
  const auto role = source.find(role_key);
  if (role == source.end() || !role->is_string()) {
    throw InputError("there is no role's name under `{}`; it has {}. Add one, or set message_field_role.", role_key,
                     keys_of(source));
  }
  if (source.contains("function_call") && !source["function_call"].is_null()) {
    throw InputError("`function_call` isn't supported. Put the call in `tool_calls`.");
  }
  Json message = {{"role", standard_role(role->get_ref<const std::string&>(), dataset)}};
  for (auto& [key, value] : source.get_ref<Json::object_t&>()) {
    if (key == "tool_calls") unpack(value, "`tool_calls`");
    if (value.is_null() || (key == "tool_calls" && value.empty())) continue;
    if (key == content_key) {
      message["content"] = std::move(value);
    } else if (key != role_key && key != "role" && key != "content") {
      message[key] = std::move(value);
    }
  }
  if (!message.contains("content")) {
    if (!message.contains("tool_calls")) {
      throw InputError("there is no text under `{}`; it has {}. Add some, or set message_field_content.", content_key,
                       keys_of(source));
    }
    message["content"] = "";
  }
  standardise_content(message);
  if (message.contains("tool_calls")) standardise_calls(message["tool_calls"]);
  return message;
}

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

// ShareGPT records may keep their system prompt apart.
void add_system_field(const Json& record, Json& messages) {
  const Json system = record.value("system", Json());
  if (system.is_null() || messages.empty() || messages[0]["role"] == "system") return;
  if (!system.is_string()) throw InputError("`system` is of type {}. Make it a string.", system.type_name());
  if (system.get_ref<const std::string&>().empty()) return;
  messages.insert(messages.begin(), Json{{"role", "system"}, {"content", system}});
}

std::vector<size_t> without_weight(const Json& messages) {
  std::vector<size_t> indices;
  for (size_t index = 0; index < messages.size(); ++index) {
    const Json weight = messages[index].value("weight", Json(1));
    if (weight != 0 && weight != 1) {
      throw InputError("message {}: `weight` is {:.40}. Make it 0 or 1.", index + 1, weight.dump());
    }
    if (weight == 0) indices.push_back(index);
  }
  return indices;
}

std::string trimmed_lower_case(std::string_view role) {
  std::string name(role.substr(0, role.find_last_not_of(" \t\r\n") + 1));
  name.erase(0, name.find_first_not_of(" \t\r\n"));
  for (char& c : name) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return name;
}

}  // namespace

std::string standard_role(std::string_view role, const DatasetConfig& dataset) {
  std::string name = trimmed_lower_case(role);
  auto meant = dataset.role_of.find(std::string(role));
  if (meant == dataset.role_of.end()) {
    meant = std::ranges::find(dataset.role_of, name, [](const auto& entry) { return trimmed_lower_case(entry.first); });
  }
  if (meant != dataset.role_of.end()) name = trimmed_lower_case(meant->second);
  if (name == "human") return "user";
  return name == "gpt" ? "assistant" : name;
}

Conversation read_conversation(Json record, const DatasetConfig& dataset) {
  const std::string key = key_in(record, dataset, &DatasetConfig::field_messages, {"conversations"});
  const auto messages = record.find(key);
  if (messages == record.end()) {
    throw InputError("the record has no `{}`, only {}. Set field_messages to the key of its list of messages.", key,
                     keys_of(record));
  }
  unpack(*messages, key);
  if (!messages->is_array()) {
    throw InputError("`{}` is of type {}. Make it a list of messages.", key, messages->type_name());
  }
  Conversation conversation{.messages = Json::array()};
  for (Json& message : *messages) {
    try {
      conversation.messages.push_back(read_message(std::move(message), dataset));
    } catch (const InputError& error) {
      throw InputError("message {}: {}", conversation.messages.size() + 1, error.what());
    }
  }
  supply_call_ids(conversation.messages);
  const bool is_sharegpt = dataset.type == DatasetConfig::Type::sharegpt;
  if (is_sharegpt) add_system_field(record, conversation.messages);
  if (dataset.drop_system_message.value_or(false) && !conversation.messages.empty() &&
      conversation.messages[0]["role"] == "system") {
    conversation.messages.erase(0);
  }
  if (is_sharegpt) conversation.unweighted = without_weight(conversation.messages);

  if (const auto tools = record.find(dataset.field_tools); tools != record.end()) {
    conversation.tools = std::move(*tools);
    unpack(conversation.tools, dataset.field_tools);
    if (!conversation.tools.is_null() && !conversation.tools.is_array()) {
      throw InputError("`{}` is of type {}. Make it a list.", dataset.field_tools, conversation.tools.type_name());
    }
    for (Json& tool : conversation.tools) unpack(tool, dataset.field_tools);
  }
  return conversation;
}

}  // namespace ballast
