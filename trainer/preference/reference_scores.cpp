#include "trainer/preference/reference_scores.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "checkpoint/run_folder.h"
#include "io/hash.h"
#include "io/json.h"
#include "io/log.h"

namespace ballast {
namespace {

std::string seal_of(const Json& line) { return fmt::format("{:016x}", checksum(line.dump())); }

// Empty if the line isn't as it was written.
std::optional<Json> unsealed(const std::string& text) {
  Json line = Json::parse(text, nullptr, false);
  if (!line.contains("checksum")) return {};
  const Json seal = line["checksum"];
  line.erase("checksum");
  return seal == seal_of(line) ? std::optional(std::move(line)) : std::nullopt;
}

template <typename T>
std::vector<T> broadcast(const World& world, const std::vector<T>& from_first) {
  const std::string bytes =
      world.broadcast({reinterpret_cast<const char*>(from_first.data()), from_first.size() * sizeof(T)});
  std::vector<T> values(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, reinterpret_cast<char*>(values.data()));
  return values;
}

}  // namespace

ReferenceScores::ReferenceScores(const World& world, std::string key, int64_t samples, const fs::path& run_folder,
                                 const fs::path& other_folder)
    : world_(world), key_(std::move(key)), scores_(world.is_first() ? slot_of(samples, false) : 0) {
  world.on_first([&] {
    const fs::path own = run_folder / checkpoint::reference_scores_name;
    std::string kept = read(own);
    if (!other_folder.empty()) kept += read(other_folder / checkpoint::reference_scores_name);
    write_atomically(own, kept);
    file_ = File::append(own);
  });
  scores_ = broadcast(world, scores_);
  const std::vector<int64_t> batches = broadcast(world, std::vector(batches_.begin(), batches_.end()));
  batches_.insert(batches.begin(), batches.end());
}

std::string ReferenceScores::read(const fs::path& file) {
  std::string kept;
  int64_t damaged = 0;
  std::ifstream lines(file);
  for (std::string text; std::getline(lines, text);) {
    const std::optional<Json> line = unsealed(text);
    damaged += !line && !lines.eof() ? 1 : 0;  // a kill may have cut the last one short
    if (!line || line->at("key") != key_ || !batches_.insert(line->at("batch").get<int64_t>()).second) continue;
    for (const Json& entry : line->at("scores")) scores_.at(entry.at(0)) = entry.at(1);
    kept += text + "\n";
  }
  if (damaged > 0)
    log::warning("{} has {} damaged line{}. The reference scores those batches again.", text_of(file), damaged,
                 damaged == 1 ? "" : "s");
  return kept;
}

void ReferenceScores::add(int64_t batch, const std::vector<std::pair<int64_t, double>>& scores) {
  for (const auto& [slot, score] : scores) scores_[slot] = score;
  batches_.insert(batch);
  world_.on_first([&] {
    Json line{{"key", key_}, {"batch", batch}, {"scores", scores}};
    const std::string seal = seal_of(line);
    line["checksum"] = seal;
    file_->write(line.dump() + "\n");
  });
}

void ReferenceScores::sync() const {
  world_.on_first([&] { file_->sync(); });
}

// The run's id is no use here, as a launch that finds no checkpoint draws a new one.
std::string reference_key(const checkpoint::RunInfo& run) {
  Fingerprint key;
  key.add(run.data_fingerprint).add(run.global_batch_size);
  for (const auto& [name, sum] : run.base_checksums) key.add(name).add(sum);
  for (const auto& [name, value] : run.settings)
    if (value != "null" && name != "lora_model_dir") key.add(name).add(value);
  return key.hex();
}

}  // namespace ballast
