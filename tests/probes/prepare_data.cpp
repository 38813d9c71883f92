// Reads a JSON list of cases from the file named, prepares each one's data, and prints a list of what came of it.

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "io/data/export.h"
#include "io/data/pipeline.h"
#include "io/error.h"
#include "io/json.h"

namespace ballast {
namespace {

// A case gives either a config file, or one file of conversations and its settings.
Config config_of(const Json& request) {
  if (request.contains("config"))
    return load_config({.file = request["config"].get<std::string>()}, ConfigUse::prepare);
  DatasetConfig dataset{.path = request["data"].get<std::string>(), .type = DatasetConfig::Type::chat_template};
  dataset.field_messages = request.value("field_messages", dataset.field_messages);
  dataset.field_tools = request.value("field_tools", dataset.field_tools);
  dataset.message_field_role = request.value("message_field_role", dataset.message_field_role);
  dataset.message_field_content = request.value("message_field_content", dataset.message_field_content);
  dataset.roles_to_train = request.value("roles_to_train", dataset.roles_to_train);
  const std::map<std::string, TrainOnEos> choices = {
      {"turn", TrainOnEos::turn}, {"all", TrainOnEos::all}, {"last", TrainOnEos::last}, {"none", TrainOnEos::none}};
  dataset.train_on_eos = choices.at(request.value("train_on_eos", "turn"));
  return {.data = {.datasets = {dataset},
                   .sequence_len = request.value("sequence_len", 8192),
                   .sample_packing = request.value("sample_packing", false),
                   .train_on_inputs = request.value("train_on_inputs", false),
                   .chat_template_jinja = request.value("chat_template_jinja", ""),
                   .prepared_path = request["cache"].get<std::string>()}};
}

// The records of a data set, before any format reads them.
Json records_of(const DatasetConfig& dataset, hub::Lookup lookup) {
  Json records = Json::array();
  const auto keep = [&](Json record) {
    records.push_back(std::move(record));
    return EncodedSample();
  };
  encode_source(find_source(dataset, "train", lookup), keep, 1, [](const EncodedSample&) {});
  return records;
}

Json outcome_of(const Json& request) {
  try {
    const Config config = config_of(request);
    const fs::path model = request.value("model", "");
    const hub::Lookup lookup = request.value("cached", false) ? hub::Lookup::cached : hub::Lookup::latest;
    if (request.value("records", false)) return {{"records", records_of(config.data.datasets.front(), lookup)}};
    const PreparedData data = prepare_data(config, model, request.value("vocab_size", 1 << 20), lookup);
    if (request.contains("export_validation")) {
      export_samples(data.validation, request["export_validation"].get<std::string>());
    }
    if (request.contains("export")) export_samples(data.train, request["export"].get<std::string>());
    return {{"report", data.report},
            {"rows", data.train.row_count()},
            {"shown", show_samples(data, config, model, request.value("show", 0), false)}};
  } catch (const Error& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) {
  using namespace ballast;
  if (argc != 2) return 2;
  Json outcomes = Json::array();
  for (const Json& request : parse_json(read_text(argv[1]), argv[1])) outcomes.push_back(outcome_of(request));
  fmt::print("{}\n", outcomes.dump());
}
