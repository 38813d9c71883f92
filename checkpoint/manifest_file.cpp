#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/format.h"
#include "io/hash.h"
#include "io/json.h"

namespace ballast::checkpoint {
namespace {

constexpr std::string_view format_name = "ballast-checkpoint";
constexpr std::string_view checksum_key = "\"checksum\"";
constexpr int64_t max_elements = int64_t{1} << 56;  // so that no count of bytes overflows

std::string to_hex(uint64_t number) { return fmt::format("{:016x}", number); }

// White space doesn't count, so a manifest survives a change of line endings or of indentation.
std::string seal_of(std::string text) {
  std::erase_if(text, [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; });
  return to_hex(checksum(text));
}

Json run_json(const RunInfo& run) {
  Json json = {{"id", run.id},
               {"base_model", run.base_model},
               {"base_revision", run.base_revision},
               {"base_fingerprint", run.base_fingerprint},
               {"base_type", name_of(run.base_type)},
               {"base_quantization", run.base_quantization},
               {"data_fingerprint", run.data_fingerprint},
               {"global_batch_size", run.global_batch_size},
               {"settings", run.settings},
               {"rules", static_cast<int>(run.rules)},
               {"base_checksums", run.base_checksums},
               {"data_files", run.data_files},
               {"adapter", nullptr}};
  if (!run.reset_rows.empty()) json["reset_rows"] = run.reset_rows;
  if (run.is_partial) json["is_partial"] = true;
  if (run.file_layout != 0) json["file_layout"] = run.file_layout;
  if (run.adapter) {
    json["adapter"] = {{"rank", run.adapter->rank},
                       {"alpha", run.adapter->alpha},
                       {"dropout", run.adapter->dropout},
                       {"rank_stabilized", run.adapter->rank_stabilized},
                       {"target_modules", run.adapter->target_modules},
                       {"saved_modules", run.adapter->saved_modules}};
    if (!run.adapter->target_parameters.empty()) json["adapter"]["target_parameters"] = run.adapter->target_parameters;
    if (run.adapter->has_magnitudes) json["adapter"]["has_magnitudes"] = true;
    if (!run.adapter->ranks.empty()) json["adapter"]["ranks"] = run.adapter->ranks;
    if (!run.adapter->alphas.empty()) json["adapter"]["alphas"] = run.adapter->alphas;
    if (!run.adapter->trained_tokens.empty()) json["adapter"]["trained_tokens"] = run.adapter->trained_tokens;
  }
  return json;
}

// [rank, ranks, count] stands for `ranks` ranks from `rank` on that hold `count` elements each.
Json ranges_json(const std::vector<Piece>& pieces) {
  Json ranges = Json::array();
  for (size_t at = 0; at < pieces.size();) {
    const Piece& start = pieces[at];
    int64_t ranks = 0;
    for (; at < pieces.size() && pieces[at].rank == start.rank + ranks && pieces[at].count == start.count; ++at) {
      ++ranks;
    }
    ranges.push_back(Json::array({start.rank, ranks, start.count}));
  }
  return ranges;
}

Json tensors_json(const Index& index) {
  Json tensors = Json::array();
  for (const TensorInfo& tensor : index.manifest.run.tensors) {
    Json arrays = Json::object();
    for (auto at = index.arrays.lower_bound({tensor.name, ""});
         at != index.arrays.end() && at->first.first == tensor.name; ++at) {
      const auto& [array, pieces] = at->second;
      arrays[array.field] = {
          {"type", type_name(array.type)}, {"elements", array.elements}, {"ranges", ranges_json(pieces)}};
    }
    tensors.push_back({{"name", tensor.name}, {"shape", tensor.shape}, {"arrays", std::move(arrays)}});
  }
  return tensors;
}

Json index_json(const Index& index) {
  const RunPosition& position = index.manifest.position;
  Json json = {{"format", format_name},
               {"version", format_version},
               {"step", position.step},
               {"total_steps", position.total_steps},
               {"loss_scale", position.loss_scale},
               {"steps_since_overflow", position.steps_since_overflow},
               {"eval_loss", nullptr},
               {"best_eval_loss", position.best_eval_loss ? Json(*position.best_eval_loss) : Json()},
               {"evaluations_since_best", position.evaluations_since_best},
               {"owes_evaluation", position.owes_evaluation},
               {"requested", index.manifest.requested},
               {"resumed_from", index.manifest.resumed_from.path},
               {"resumed_from_step", index.manifest.resumed_from.step},
               {"run", run_json(index.manifest.run)},
               {"files", Json::object()},
               {"shards", Json::array()},
               {"tensors", tensors_json(index)}};
  if (position.eval_loss && std::isfinite(*position.eval_loss)) json["eval_loss"] = *position.eval_loss;
  for (const auto& [name, sum] : index.attachments) json["files"][name] = to_hex(sum);
  for (const auto& [rank, shard] : index.shards) {
    json["shards"].push_back({{"rank", rank},
                              {"bytes", shard.bytes},
                              {"table_offset", shard.table_offset},
                              {"blocks", shard.blocks},
                              {"table_checksum", to_hex(shard.table_checksum)},
                              {"rest_checksum", to_hex(shard.rest_checksum)}});
  }
  return json;
}

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

int64_t count_of(const Json& json) {
  require(json.is_number_unsigned() && json.get<uint64_t>() <= max_elements, "a count is out of range");
  return json.get<int64_t>();
}

uint64_t from_hex(const Json& json) {
  const auto text = json.get<std::string>();
  uint64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number, 16);
  return number;
}

NumberType number_type_of(const std::string& name) {
  for (const NumberType type : {NumberType::fp32, NumberType::bf16, NumberType::fp16}) {
    if (name == name_of(type)) return type;
  }
  throw std::invalid_argument("base_type is unknown");
}

RunInfo parse_run(const Json& json) {
  RunInfo run;
  json.at("id").get_to(run.id);
  json.at("base_model").get_to(run.base_model);
  json.at("base_revision").get_to(run.base_revision);
  json.at("base_fingerprint").get_to(run.base_fingerprint);
  run.base_type = number_type_of(json.at("base_type").get<std::string>());
  json.at("base_quantization").get_to(run.base_quantization);
  json.at("data_fingerprint").get_to(run.data_fingerprint);
  json.at("global_batch_size").get_to(run.global_batch_size);
  json.at("settings").get_to(run.settings);
  run.rules = json.contains("rules") ? static_cast<Rules>(count_of(json.at("rules"))) : Rules::first_release;
  require(run.rules >= Rules::first_release, "its rules are unknown");
  if (json.contains("base_checksums")) json["base_checksums"].get_to(run.base_checksums);
  if (json.contains("data_files")) json["data_files"].get_to(run.data_files);
  run.reset_rows = json.value("reset_rows", std::vector<int32_t>());
  run.is_partial = json.value("is_partial", false);
  run.file_layout = count_of(json.value("file_layout", Json(0U)));
  if (const Json& adapter = json.at("adapter"); !adapter.is_null()) {
    run.adapter = AdapterInfo{count_of(adapter.at("rank")),
                              adapter.at("alpha").get<double>(),
                              adapter.at("dropout").get<double>(),
                              adapter.at("rank_stabilized").get<bool>(),
                              adapter.at("target_modules").get<std::vector<std::string>>(),
                              adapter.value("saved_modules", std::vector<std::string>()),
                              adapter.value("target_parameters", std::vector<std::string>()),
                              adapter.value("has_magnitudes", false)};
    adapter.value("ranks", Json::object()).get_to(run.adapter->ranks);
    adapter.value("alphas", Json::object()).get_to(run.adapter->alphas);
    adapter.value("trained_tokens", Json::object()).get_to(run.adapter->trained_tokens);
  }
  return run;
}

StoredArray parse_array(const Index& index, const std::string& tensor, const std::string& field, const Json& json) {
  const auto type = parse_element_type(json.at("type").get<std::string>());
  require(type.has_value(), "an array's type is unknown");
  StoredArray stored{{tensor, field, *type, count_of(json.at("elements"))}, {}};
  int64_t next = 0;
  for (const Json& range : json.at("ranges")) {
    const int64_t start = count_of(range.at(0));
    const int64_t end = start + count_of(range.at(1));
    const int64_t count = count_of(range.at(2));
    for (int64_t rank = start; rank < end; ++rank, next += count) {
      require(index.shards.contains(rank) && count > 0 && next < stored.array.elements, "a range is misplaced");
      stored.pieces.push_back({rank, next, count});
    }
  }
  require(next == stored.array.elements, "the ranges don't cover an array");
  return stored;
}

void parse_tensor(Index& index, const Json& json) {
  TensorInfo& tensor = index.manifest.run.tensors.emplace_back();
  json.at("name").get_to(tensor.name);
  int64_t elements = 1;
  for (const Json& size : json.at("shape")) {
    tensor.shape.push_back(count_of(size));
    require(tensor.shape.back() > 0 && tensor.shape.back() <= max_elements / elements, "a shape is out of range");
    elements *= tensor.shape.back();
  }
  for (const auto& [field, array] : json.at("arrays").items()) {
    index.arrays[{tensor.name, field}] = parse_array(index, tensor.name, field, array);
  }
  const Array& weights = index.arrays[{tensor.name, weight_field}].array;
  require(weights.elements == elements && weights.type == ElementType::f32, "a tensor's weights don't fit its shape");
}

void locate_blocks(Index& index) {
  std::map<int64_t, int64_t> rows;
  for (auto& [key, stored] : index.arrays) {
    for (Piece& piece : stored.pieces) {
      int64_t& row = rows[piece.rank];
      piece.first_block = row;
      row += blocks_in(piece.count * element_bytes(stored.array.type));
    }
  }
  for (const auto& [rank, shard] : index.shards) {
    require(rows[rank] == shard.blocks && shard.blocks * int64_t{sizeof(Block)} <= shard.bytes,
            "a shard's blocks don't match its ranges");
  }
}

Index parse_index(const Json& json) {
  Index index;
  index.manifest.run = parse_run(json.at("run"));
  json.at("requested").get_to(index.manifest.requested);
  RunPosition& position = index.manifest.position;
  position.step = count_of(json.at("step"));
  json.at("total_steps").get_to(position.total_steps);
  json.at("loss_scale").get_to(position.loss_scale);
  json.at("steps_since_overflow").get_to(position.steps_since_overflow);
  if (!json.at("eval_loss").is_null()) position.eval_loss = json.at("eval_loss").get<double>();
  if (const Json best = json.value("best_eval_loss", Json()); !best.is_null())
    position.best_eval_loss = best.get<double>();
  position.evaluations_since_best = json.value("evaluations_since_best", int64_t{0});
  position.owes_evaluation = json.value("owes_evaluation", false);
  index.manifest.resumed_from = {json.value("resumed_from", ""), json.value("resumed_from_step", int64_t{-1})};
  for (const auto& [name, sum] : json.at("files").items()) {
    require(!name.starts_with('/') && name.find("..") == std::string::npos && name.find("//") == std::string::npos,
            "a file lies outside the folder");
    index.attachments[name] = from_hex(sum);
  }
  for (const Json& shard : json.at("shards")) {
    index.shards[count_of(shard.at("rank"))] = {count_of(shard.at("bytes")), count_of(shard.at("table_offset")),
                                                count_of(shard.at("blocks")), from_hex(shard.at("table_checksum")),
                                                from_hex(shard.at("rest_checksum"))};
  }
  for (const Json& tensor : json.at("tensors")) parse_tensor(index, tensor);
  locate_blocks(index);
  return index;
}

}  // namespace

void write_index(const fs::path& folder, const Index& index) {
  const auto dump = [](const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); };
  const Json json = index_json(index);
  // One line for each shard and tensor is short, and still reads well.
  std::string text = "{\n";
  for (const auto& [key, value] : json.items()) {
    text += fmt::format("  \"{}\": ", key);
    if (value.is_array()) {
      text += '[';
      for (const Json& line : value) text += (text.back() == '[' ? "\n    " : ",\n    ") + dump(line);
      text += "\n  ],\n";
    } else {
      text += dump(value) + ",\n";
    }
  }
  text += fmt::format("  {}: \"{}\"\n}}\n", checksum_key, seal_of(text));
  File::create(folder / manifest_name).write(text);
}

Index read_index(const fs::path& folder, const std::string& name) {
  const fs::path path = folder / name;
  std::error_code error;
  if (!fs::exists(path, error) && !error) throw Damage(path, "is missing");
  const std::string text = [&] {
    // A file that can't be opened is out of reach rather than damaged, and the plain error says why.
    const File reachable = File::open(path);
    try {
      return read_text(path);
    } catch (const InputError&) {
      throw Damage(path, "is damaged: it is not UTF-8 text of a manifest's size");
    }
  }();
  Json json;
  try {
    json = parse_json(text, manifest_name);
  } catch (const InputError&) {
    throw Damage(path, text.empty() ? "is empty" : "is damaged: it is not valid JSON");
  }
  try {
    require(json.at("format").get<std::string>() == format_name, "it is not a manifest of Ballast's");
    if (const int64_t version = count_of(json.at("version")); version > format_version) {
      throw InputError("{} has checkpoint format version {}, and this Ballast reads up to version {}. Use a newer one.",
                       text_of(path), version, format_version);
    }
    const auto seal = json.at("checksum").get<std::string>();
    require(json.back() == seal && seal_of(text.substr(0, text.rfind(checksum_key))) == seal,
            "it doesn't match its checksum");
    if (json.at("run").value("rules", int64_t{0}) > static_cast<int64_t>(Rules::current))
      throw InputError("{} is of a run that a newer Ballast began, which reads its data otherwise. Use a newer one.",
                       text_of(path));
    return parse_index(json);
  } catch (const Json::exception&) {
    throw Damage(path, "is damaged: a key is missing or has the wrong type");
  } catch (const std::invalid_argument& reason) {
    throw Damage(path, fmt::format("is damaged: {}", reason.what()));
  }
}

}  // namespace ballast::checkpoint
