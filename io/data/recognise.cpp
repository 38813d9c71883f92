#include "io/data/recognise.h"

#include <nlohmann/json.hpp>

#include "io/data/encoder.h"
#include "io/data/source.h"
#include "io/error.h"

namespace ballast {
namespace {

using Names = std::initializer_list<const char*>;

const std::vector<std::string> list_columns{"messages", "conversations", "conversation",
                                            "tools",    "input_ids",     "labels"};

std::vector<Json> first_records(const Source& source, int64_t most) {
  std::vector<Json> records;
  for (DataFile file : source.parts.at(0).files) {
    file.list_columns = list_columns;
    const std::unique_ptr<RecordReader> reader = open_records(file);
    for (RawRecord raw; std::ssize(records) < most && reader->next(raw); raw = {}) {
      try {
        records.push_back(reader->parse(raw));
      } catch (const InputError& error) {
        throw InputError("{}: {}", place_of(file.path, raw), error.what());
      }
    }
    if (std::ssize(records) == most) break;
  }
  if (records.empty()) throw InputError("{} has no records. Add some, or name other data.", source.name);
  return records;
}

std::string first_of(const Json& object, Names names) {
  const auto* found = std::ranges::find_if(names, [&](const char* name) { return object.contains(name); });
  return found == names.end() ? "" : *found;
}

Recognised conversations(const Json& record, const std::string& field) {
  std::string lines = "type: chat_template\n";
  const auto name = [&](std::string_view key, const std::string& found, std::string_view usual) {
    if (!found.empty() && found != usual) lines += fmt::format("{}: {}\n", key, found);
  };
  name("field_messages", field, "messages");
  name("message_field_role", first_of(record[field][0], {"role", "from", "speaker"}), "role");
  name("message_field_content", first_of(record[field][0], {"content", "value", "text"}), "content");
  return {{}, lines, "conversations; only the assistant's turns are trained", true};
}

std::optional<Recognised> shape_of(const Json& record) {
  if (record.contains("input_ids") && record.contains("labels"))
    return Recognised{{}, "", "token ids and their labels"};
  if (const std::string field = first_of(record, {"messages", "conversations", "conversation"});
      !field.empty() && record[field].is_array() && !record[field].empty())
    return conversations(record, field);

  const std::string asked = first_of(record, {"instruction", "prompt", "question", "query", "problem", "input"});
  const std::string answer = first_of(record, {"output", "response", "completion", "answer", "solution", "target"});
  const std::string extra = asked == "input" ? "" : first_of(record, {"input", "context"});
  const std::string pairs = fmt::format("pairs of `{0}` and `{1}`; only `{1}` is trained", asked, answer);
  if (asked == "instruction" && answer == "output" && extra != "context")
    return Recognised{{}, "type: alpaca\n", pairs};
  if (asked == "instruction" && answer == "response" && extra == "context")
    return Recognised{{}, "type: dolly\n", pairs};
  if (!asked.empty() && !answer.empty()) {
    std::string lines = fmt::format("type:\n  field_instruction: {}\n  field_output: {}\n", asked, answer);
    if (!extra.empty())
      lines += fmt::format("  field_input: {}\n  no_input_format: \"{{instruction}}\\n\\n\"\n", extra);
    lines += fmt::format("  format: \"{{instruction}}\\n\\n{}\"\n", extra.empty() ? "" : R"({input}\n\n)");
    return Recognised{{}, lines, pairs};
  }

  const std::string text = first_of(record, {"text", "content", "document"});
  if (text.empty()) return {};
  return Recognised{
      {}, "type: completion\n" + (text == "text" ? "" : "field: " + text + "\n"), "plain text, all trained"};
}

}  // namespace

Recognised recognise(const fs::path& data, int64_t most) {
  const Source source = find_source({.path = data}, "train", hub::Lookup::latest);
  std::vector<Json> records = first_records(source, most);
  std::optional<Recognised> found = shape_of(records.front());
  if (!found)
    throw InputError(
        "{}: its first record has {}, which is no format that `init` knows. Rename the keys to `messages`, to "
        "`instruction` and `output`, or to `text`; or name them in a config, as docs/data.md shows.",
        source.name, keys_of(records.front()));
  found->records = std::move(records);
  return *std::move(found);
}

}  // namespace ballast
