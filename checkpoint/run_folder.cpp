#include "checkpoint/run_folder.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "checkpoint/claim.h"
#include "checkpoint/consolidate.h"
#include "checkpoint/format.h"
#include "checkpoint/pruner.h"
#include "io/hash.h"
#include "io/json.h"
#include "io/log.h"
#include "io/run/sweep_list.h"

namespace ballast::checkpoint {
namespace {

constexpr std::string_view checkpoint_prefix = "checkpoint-";
constexpr std::string_view damaged_prefix = "damaged-";
constexpr std::array run_files = {"final",       "metrics.jsonl",      "summary.json", "config.resolved.yaml",
                                  "train.log",   "tensorboard",        "profile.json", "trace.json",
                                  "report.html", reference_scores_name};

std::string checkpoint_name(int64_t step) { return fmt::format("{}{}", checkpoint_prefix, step); }

fs::path unused_name(const fs::path& folder, std::string_view stem) {
  for (int number = 1;; ++number) {
    fs::path path = folder / fmt::format("{}-{}", stem, number);
    if (!is_present(path)) return path;
  }
}

// Never makes the parent: that would bring back a generation's folder that another launch has taken away.
void make_folder(const fs::path& path) {
  std::error_code error;
  fs::create_directory(path, error);
  if (error) throw Failure("cannot create {}: {}. Check the free space.", text_of(path), error.message());
}

// The id of the run whose checkpoints the folder holds, or "".
std::string identify_run(const fs::path& run_folder, bool fresh) {
  std::string id;
  fs::path witness;
  for (const fs::path& checkpoint : list_checkpoints(run_folder)) {
    if (!resembles_checkpoint(checkpoint) && !entries_of(checkpoint).empty()) {
      throw InputError("{} is not a checkpoint of Ballast's. Choose another output_dir, or move it away.",
                       text_of(checkpoint));
    }
    if (fresh) continue;
    std::string own;
    try {
      own = read_index(checkpoint).manifest.run.id;
    } catch (const Damage&) {
      continue;  // resuming says so
    }
    if (!id.empty() && own != id) {
      throw InputError("{} and {} belong to different runs. Move one away, choose another output_dir, or use --fresh.",
                       text_of(witness), text_of(checkpoint));
    }
    id = own;
    witness = checkpoint;
  }
  return id;
}

void wait_for_shards(const fs::path& staging, const Index& index, double patience) {
  const Stopwatch waited;
  for (const auto& [rank, shard] : index.shards) {
    const fs::path path = staging / shard_name(rank);
    while (true) {
      try {
        if (File::open(path).size() == shard.bytes) break;
      } catch (const InputError&) {
        entries_of(staging);  // listing makes NFS forget that the name was missing
      }
      if (waited.seconds() > patience || !is_present(staging)) {
        throw Failure(
            "{} was written by rank {}, and can't be seen in full from here. Put output_dir on a file system "
            "that all nodes share.",
            text_of(path), rank);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
  }
}

void attach(const fs::path& staging, const Attachments& attachments, Index& index) {
  const auto add = [&](const std::string& name, std::string_view contents) {
    make_folder((staging / name).parent_path());
    File::create(staging / name).write(contents);
    index.attachments[name] = checksum(contents);
  };
  add("config.yaml", attachments.config_yaml);
  make_folder(staging / model_prefix);
  for (const auto& [name, contents] : attachments.model_files) add(model_prefix + name, contents);
}

void sync_tree(const fs::path& folder) {
  for (const fs::path& entry : entries_of(folder)) {
    std::error_code ignored;
    if (fs::is_directory(entry, ignored)) {
      sync_tree(entry);
    } else if (entry.extension() != ".h5") {  // each rank has synced its own
      sync_path(entry);
    }
  }
  sync_path(folder);
}

// Whether `old` is an output of the run in which nobody has added or edited a file. The weights differ from step to
// step. So do the model card and the settings, whose checksums the result has recorded.
bool is_replaceable(const fs::path& old, const fs::path& replacement, const std::string& run_id) {
  if (!is_present(old / origin_file)) return false;
  Json origin = Json::parse(read_bytes(old / origin_file), nullptr, false);
  if (!origin.is_object() || origin["run_id"] != run_id) return false;
  const bool is_same_step = origin["step"] == read_json_object(replacement / origin_file)["step"];
  const Json& checksums = origin["checksums"];
  const auto sum = [](const fs::path& file) { return Fingerprint().add_contents(file).hex(); };
  std::error_code error;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(old, error)) {
    const fs::path& file = entry.path();
    const fs::path counterpart = replacement / file.lexically_relative(old);
    if (!is_present(counterpart) || entry.is_directory() != fs::is_directory(counterpart)) return false;
    const std::string name = file.lexically_relative(old);
    if (!entry.is_regular_file() || name == origin_file || (!is_same_step && file.extension() == ".safetensors"))
      continue;
    if (Json(sum(file)) != (checksums.contains(name) ? checksums[name] : Json(sum(counterpart)))) return false;
  }
  return !error;
}

}  // namespace

std::optional<int64_t> step_of(const fs::path& path) {
  return number_after(checkpoint_prefix, text_of(path.filename()));
}

bool is_run_entry(const fs::path& entry) {
  const std::string name = entry.filename();
  return step_of(entry) || std::ranges::count(run_files, name) > 0 ||
         name.starts_with(fmt::format("{}{}", damaged_prefix, checkpoint_prefix));
}

std::vector<fs::path> list_checkpoints(const fs::path& run_folder) {
  std::vector<fs::path> found = entries_of(run_folder);
  std::erase_if(found, [](const fs::path& path) {
    std::error_code ignored;
    return !step_of(path) || !fs::is_directory(path, ignored) || is_pruned(path);
  });
  std::ranges::sort(found, std::greater{}, step_of);
  return found;
}

std::vector<fs::path> checkpoints_at(const fs::path& path) {
  if (resembles_checkpoint(path)) return {path};
  std::vector<fs::path> found = list_checkpoints(path);
  // One that a live run has just deleted stays listed, so that the caller looks again.
  std::erase_if(found, [](const fs::path& one) { return !resembles_checkpoint(one) && is_present(one); });
  if (found.empty()) {
    throw InputError("{} {}. Give a run's output_dir, or one of the checkpoint-STEP folders in it.", text_of(path),
                     is_present(path) ? "holds no checkpoint of Ballast's" : "doesn't exist");
  }
  return found;
}

std::optional<Saved> read_saved(const fs::path& checkpoint, const std::string& run_id,
                                const std::function<void(const Damage&)>& on_damage) {
  try {
    const Reader reader(checkpoint);
    const Manifest& manifest = reader.manifest();
    if (manifest.run.id != run_id) return {};
    return Saved{checkpoint, manifest.position.step, manifest.requested, manifest.position.eval_loss};
  } catch (const Damage& damage) {
    if (on_damage) on_damage(damage);
    return {};
  } catch (const InputError&) {
    return {};
  }
}

std::vector<Saved> whole_checkpoints(const fs::path& run_folder, const std::string& run_id,
                                     const std::function<void(const Damage&)>& on_damage) {
  std::vector<Saved> saved;
  for (const fs::path& path : list_checkpoints(run_folder))
    if (std::optional<Saved> one = read_saved(path, run_id, on_damage)) saved.push_back(*std::move(one));
  return saved;
}

const Saved* best_of(const std::vector<Saved>& saved) {
  const Saved* best = nullptr;
  for (const Saved& one : saved) {
    if (one.eval_loss && (best == nullptr || *one.eval_loss <= *best->eval_loss)) best = &one;
  }
  return best;
}

void check_run_folder(const fs::path& run_folder, bool fresh) {
  if (is_sweep(run_folder))
    throw InputError("{} holds a sweep. Submit it with its --sweep options, or choose another output_dir.",
                     text_of(run_folder));
  identify_run(run_folder, fresh);
}

RunFolder::RunFolder(fs::path path, bool fresh, Patience patience, const Lineage& lineage)
    : path_(std::move(path)), patience_(patience) {
  check_run_folder(path_, fresh);
  const bool is_new = !is_present(path_ / claims_name) && list_checkpoints(path_).empty();
  make_folders(path_);
  claim_ = std::make_unique<Claim>(path_, patience_, lineage);
  pruner_ = std::make_unique<Pruner>(path_, *claim_);
  if (fresh) move_run_aside();
  if (is_new) move_namesakes_aside();
  run_id_ = identify_run(path_, false);
  if (access((path_ / "..").c_str(), R_OK) == 0) sync_path(path_ / "..");  // a cluster's may allow only passing through
}

RunFolder::~RunFolder() = default;

// The newest checkpoint goes last, so that a kill half way leaves a run that resumes where it stood.
void RunFolder::move_run_aside() {
  std::vector<fs::path> own;
  for (const fs::path& entry : entries_of(path_))
    if (step_of(entry) ? is_pruned(entry) : is_run_entry(entry)) own.push_back(entry);
  const std::vector<fs::path> checkpoints = list_checkpoints(path_);
  own.insert(own.end(), checkpoints.rbegin(), checkpoints.rend());
  if (!own.empty()) log::info("The earlier run is now in {}.", text_of(move_aside(own)));
}

// Other tools give their files the names of those that a run would overwrite.
void RunFolder::move_namesakes_aside() {
  std::vector<fs::path> found;
  for (const char* name : {"metrics.jsonl", "summary.json"})
    if (is_present(path_ / name)) found.push_back(path_ / name);
  if (!found.empty()) log::info("The metrics that {} held are now in {}.", text_of(path_), text_of(move_aside(found)));
}

fs::path RunFolder::move_aside(const std::vector<fs::path>& entries) {
  fs::path aside = unused_name(path_, "previous-run");
  make_folder(aside);
  for (const fs::path& entry : entries) claim_->move(entry, aside / entry.filename());
  sync_path(aside);
  sync_path(path_);
  return aside;
}

void RunFolder::go_back_to(const fs::path& checkpoint, int64_t step) {
  std::vector<fs::path> later = list_checkpoints(path_);
  std::error_code ignored;
  std::erase_if(later,
                [&](const fs::path& one) { return step_of(one) < step || fs::equivalent(one, checkpoint, ignored); });
  if (later.empty()) return;
  if (is_present(path_ / "final")) later.push_back(path_ / "final");
  std::ranges::reverse(later);
  const fs::path aside = move_aside(later);
  if (is_present(path_ / "metrics.jsonl"))
    write_atomically(aside / "metrics.jsonl", read_bytes(path_ / "metrics.jsonl"));
  log::info("What the run had saved after step {} is now in {}.", step, text_of(aside));
}

bool RunFolder::is_lost() const { return claim_->is_lost(); }

void RunFolder::check_claim() const { claim_->check(); }

fs::path RunFolder::begin_save(int64_t step) {
  claim_->check();
  fs::path staging = claim_->scratch(checkpoint_name(step));
  make_folder(staging);
  return staging;
}

fs::path RunFolder::commit(const fs::path& staging, const Manifest& manifest, std::span<const std::string> receipts,
                           const Attachments& attachments) {
  return commit(staging, build_index(manifest, receipts), attachments);
}

fs::path RunFolder::commit(const fs::path& staging, Index index, const Attachments& attachments) {
  claim_->check();
  const Manifest& manifest = index.manifest;
  fs::path destination = path_ / checkpoint_name(manifest.position.step);
  if (!run_id_.empty() && manifest.run.id != run_id_) {
    throw InputError("{} holds another run's checkpoints. Choose another output_dir, or use --fresh.", text_of(path_));
  }
  if (is_present(destination) && destination == unsynced_commit_) {
    abandon(staging);
    return finish_commit();
  }
  if (is_pruned(destination))
    log::info("The files that were left in {} are now in {}.", text_of(destination),
              text_of(move_aside({destination})));
  if (is_present(destination)) {
    throw Failure("{} already exists, and is never replaced. Move it away to save this step again.",
                  text_of(destination));
  }
  wait_for_shards(staging, index, patience_.late_shard_seconds);
  attach(staging, attachments, index);
  write_index(staging, index);
  Reader reader(staging);  // what can't be opened is not committed
  if (manifest.requested && manifest.run.adapter) {
    make_folder(staging / "adapter");
    write_adapter(reader, staging / "adapter", NumberType::fp32);
  }
  sync_tree(staging);
  claim_->move(staging, destination);
  run_id_ = manifest.run.id;
  last_commit_ = unsynced_commit_ = destination;
  return finish_commit();
}

fs::path RunFolder::finish_commit() {
  sync_path(path_);
  return std::exchange(unsynced_commit_, {});
}

void RunFolder::abandon(const fs::path& staging) {
  // Only a folder from begin_save, so never a checkpoint. What can't be deleted now goes with the claim.
  if (staging.parent_path().parent_path() != path_ / claims_name) return;
  std::error_code ignored;
  fs::remove_all(staging, ignored);
}

void RunFolder::prune(int64_t limit, int64_t recovery_limit) {
  claim_->check();
  std::vector<fs::path> spared = spared_;
  spared.push_back(last_commit_);
  pruner_->prune(run_id_, limit, recovery_limit, spared);
}

void RunFolder::set_aside(const fs::path& damaged) {
  claim_->check();
  if (!is_present(damaged)) return;
  if (std::error_code ignored; !fs::equivalent(damaged, path_ / damaged.filename(), ignored)) {
    throw Failure("{} is not in {}, so this run doesn't move it.", text_of(damaged), text_of(path_));
  }
  const fs::path aside = unused_name(path_, fmt::format("{}{}", damaged_prefix, text_of(damaged.filename())));
  claim_->move(damaged, aside);
  sync_path(path_);
  log::info("{} is now {}.", text_of(damaged), text_of(aside));
  run_id_ = identify_run(path_, false);
}

void RunFolder::record_evaluation(const fs::path& checkpoint, const RunPosition& position) {
  Index index = read_index(checkpoint);
  index.manifest.position = position;
  const fs::path staging = begin_save(position.step);
  write_index(staging, index);
  sync_path(staging / manifest_name);
  claim_->move(staging / manifest_name, checkpoint / manifest_name);
  sync_path(checkpoint);
  abandon(staging);
}

void RunFolder::write_final(const fs::path& checkpoint, const std::string& base_model) {
  claim_->check();
  const fs::path final = path_ / "final";
  const fs::path staging = claim_->scratch("final");
  consolidate({.source = checkpoint, .output = staging, .base_model = base_model});
  if (is_present(final) && is_replaceable(final, staging, read_index(checkpoint).manifest.run.id)) {
    claim_->remove(final);
  } else if (is_present(final)) {
    const fs::path aside = unused_name(path_, "previous-final");
    claim_->move(final, aside);
    log::warning("{} held files that differ from this run's. It is now {}.", text_of(final), text_of(aside));
  }
  claim_->move(staging, final);
  sync_path(path_);
}

}  // namespace ballast::checkpoint
