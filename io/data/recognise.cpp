#include "io/data/recognise.h"

#include <nlohmann/json.hpp>

#include "io/data/encoder.h"
#include "io/data/source.h"
#include "io/error.h"

namespace ballast {
namespace {

// The key as the object spells it, in any letter case.
std::string first_of(const Json& object, std::initializer_list<std::string_view> names) {
  const auto lower = [](char c) { return std::tolower(static_cast<unsigned char>(c)); };
  for (const std::string_view name : names)
    for (const auto& item : object.items())
      if (std::ranges::equal(item.key(), name, {}, lower, lower)) return item.key();
  return "";
}

// A table's cell may hold JSON.
Json unpacked(const Json& cell) {
  return cell.is_string() ? Json::parse(cell.get<std::string>(), nullptr, false) : cell;
}

std::optional<Recognised> as_conversations(const Json& record) {
  const std::string field = first_of(record, {"messages", "conversations", "conversation"});
  const Json turns = field.empty() ? Json() : unpacked(record[field]);
  if (!turns.is_array() || turns.empty()) return {};
  const bool is_sharegpt = field == "conversations" && turns[0].contains("from") && turns[0].contains("value");
  std::string lines = is_sharegpt ? "type: sharegpt\n" : "type: chat_template\n";
  const auto name = [&](std::string_view key, const std::string& found, std::string_view usual) {
    if (!is_sharegpt && !found.empty() && found != usual) lines += fmt::format("{}: {}\n", key, found);
  };
  name("field_messages", field, "messages");
  name("message_field_role", first_of(turns[0], {"role", "from", "speaker"}), "role");
  name("message_field_content", first_of(turns[0], {"content", "value", "text"}), "content");
  return Recognised{lines, "conversations; only the assistant's turns are trained", true};
}

std::optional<Recognised> as_pairs(const Json& record) {
  const std::string asked = first_of(record, {"instruction", "prompt", "question", "query", "problem", "input"});
  const std::string answer = first_of(record, {"output", "response", "completion", "answer", "solution", "target"});
  if (asked.empty() || answer.empty()) return {};
  const std::string extra = asked == first_of(record, {"input"}) ? "" : first_of(record, {"input", "context"});
  const std::string system = first_of(record, {"system", "system_prompt"});
  const std::string description = fmt::format("pairs of `{0}` and `{1}`; only `{1}` is trained", asked, answer);
  if (asked == "instruction" && system.empty()) {
    if (answer == "output" && (extra.empty() || extra == "input")) return Recognised{"type: alpaca\n", description};
    if (answer == "response" && extra == "context") return Recognised{"type: dolly\n", description};
  }
  std::string lines = fmt::format("type:\n  field_instruction: {}\n  field_output: {}\n", asked, answer);
  if (!system.empty()) lines += fmt::format("  field_system: {}\n  system_format: \"{{system}}\\n\\n\"\n", system);
  if (!extra.empty()) lines += fmt::format("  field_input: {}\n  no_input_format: \"{{instruction}}\\n\\n\"\n", extra);
  lines += fmt::format("  format: \"{{instruction}}\\n\\n{}\"\n", extra.empty() ? "" : R"({input}\n\n)");
  return Recognised{lines, description};
}

std::optional<Recognised> shape_of(const Json& record) {
  if (record.contains("input_ids") && record.contains("labels")) return Recognised{"", "token ids and their labels"};
  if (auto found = as_conversations(record)) return found;
  if (auto found = as_pairs(record)) return found;
  const std::string text = first_of(record, {"text", "content", "document"});
  if (text.empty()) return {};
  return Recognised{"type: completion\n" + (text == "text" ? "" : "field: " + text + "\n"), "plain text, all trained"};
}

// A key that only some records have counts too.
Json merged(const DatasetConfig& dataset) {
  Json all = Json::object();
  for (const Json& record : FirstRecords(dataset).records)
    for (const auto& [key, value] : record.items())
      if (all[key].is_null()) all[key] = value;
  return all;
}

}  // namespace

FirstRecords::FirstRecords(const DatasetConfig& dataset) {
  const Source source = find_source(dataset, "train", hub::Lookup::latest);
  for (const DataFile& file : source.parts.at(0).files) {
    const std::unique_ptr<RecordReader> reader = open_records(file);
    for (RawRecord raw; count < most_counted && reader->next(raw); raw = {}) {
      try {
        if (count++ < most_kept) records.push_back(reader->parse(raw));
      } catch (const InputError& error) {
        throw InputError("{}: {}", place_of(file.path, raw), error.what());
      }
    }
    if (count == most_counted) break;
  }
  if (records.empty()) throw InputError("{} has no records. Add some, or name other data.", source.name);
}

Recognised recognise(DatasetConfig dataset) {
  // With this type no cell is parsed, and a .txt file is lines of text. With the next, that file is JSON.
  dataset.type = DatasetConfig::Type::completion;
  Json record = merged(dataset);
  if (record.size() == 1 && record.contains("text") && unpacked(record["text"]).is_object()) {
    dataset.type = DatasetConfig::Type::alpaca;
    record = merged(dataset);
  }
  if (const std::optional<Recognised> found = shape_of(record)) return *found;
  throw InputError(
      "{}: its records have {}, which is no format that `init` knows. Rename the keys to `messages`, to "
      "`instruction` and `output`, or to `text`; or name them in a config, as docs/data.md shows.",
      text_of(dataset.path), keys_of(record));
}

}  // namespace ballast
