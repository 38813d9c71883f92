#include "trainer/saved_state.h"

#include "checkpoint/format.h"
#include "checkpoint/reader.h"
#include "checkpoint/shard_writer.h"
#include "io/log.h"
#include "trainer/shard/load.h"

namespace ballast {
namespace {

int64_t element_bytes(const checkpoint::Array& array) { return array.type == checkpoint::ElementType::f32 ? 4 : 1; }

void load_array(checkpoint::Reader& reader, Memory& memory, const HeldArray& held) {
  std::vector<std::byte> piece;
  for (int64_t done = 0; done < std::ssize(held.memory); done += staging_bytes) {
    piece.resize(static_cast<size_t>(std::min(staging_bytes, std::ssize(held.memory) - done)));
    reader.read(held.array.tensor, held.array.field, held.first + done / element_bytes(held.array), piece);
    memory.write(piece, slice(held.memory, done, std::ssize(piece)));
  }
}

}  // namespace

SavedState::SavedState(RankState& rank, Learner& learner, checkpoint::RunFolder* folder)
    : rank_(rank), learner_(learner), folder_(folder) {}

checkpoint::Manifest SavedState::load(const fs::path& path, bool& damaged) {
  const auto noting_damage = [&](const auto& work) {
    try {
      work();
    } catch (const checkpoint::Damage&) {
      damaged = true;
      throw;
    }
  };
  std::optional<checkpoint::Reader> reader;
  rank_.world.agree([&] { noting_damage([&] { reader.emplace(path); }); });
  load_shards(rank_, true, [&](const Tensor& tensor, int64_t first, std::span<float> into) {
    noting_damage([&] { reader->read(tensor.name, checkpoint::weight_field, first, std::as_writable_bytes(into)); });
  });
  rank_.world.agree([&] {
    for (const HeldArray& held : learner_.optimizer().state())
      noting_damage([&] { load_array(*reader, rank_.memory, held); });
  });
  return reader->manifest();
}

std::optional<checkpoint::Manifest> SavedState::resume() {
  const World& world = rank_.world;
  const fs::path& run_folder = rank_.job.config.output_dir;
  std::vector<fs::path> paths;
  world.on_first([&] { paths = checkpoint::list_checkpoints(run_folder); });
  for (size_t tried = 0;; ++tried) {
    newest_ = world.broadcast(tried < paths.size() ? text_of(paths[tried]) : "");
    if (newest_.empty() && tried == 0) return {};
    if (newest_.empty())
      throw SharedError(ExitStatus::bad_input,
                        fmt::format("{}: no checkpoint is whole. Restore one from a copy, or add --fresh to move them "
                                    "aside and start again.",
                                    text_of(run_folder)));
    bool damaged = false;
    try {
      checkpoint::Manifest manifest = load(newest_, damaged);
      world.on_first([&] {
        for (size_t index = 0; index < tried; ++index) folder_->set_aside(paths[index]);
      });
      return manifest;
    } catch (const SharedError& error) {
      std::array<double, 1> votes{damaged ? 1.0 : 0.0};
      world.sum(votes);
      if (votes[0] == 0) throw;
      log::warning("Can't resume from {}: {}", text_of(newest_), error.what());
    }
  }
}

void SavedState::save(const checkpoint::Manifest& manifest, const checkpoint::Attachments& attachments) {
  const World& world = rank_.world;
  std::vector<HeldArray> arrays = learner_.optimizer().masters();
  for (HeldArray& held : learner_.optimizer().state()) arrays.push_back(std::move(held));
  std::vector<checkpoint::HeldRange> ranges;
  for (const HeldArray& held : arrays) {
    if (held.memory.empty() || !(held.replicated ? world.is_first() : rank_.is_primary())) continue;
    ranges.push_back(
        {held.array, held.first, std::ssize(held.memory) / element_bytes(held.array),
         [&](int64_t offset, int64_t size) { return rank_.memory.view(slice(held.memory, offset, size)); }});
  }

  fs::path staging;
  world.on_first([&] { staging = folder_->begin_save(manifest.position.step); });
  staging = world.broadcast(staging);
  try {
    std::string receipt;
    world.agree([&] {
      if (!ranges.empty())
        receipt = checkpoint::write_shard(staging, world.rank(), manifest.run.id, manifest.position.step, ranges);
    });
    const std::vector<std::string> receipts = world.gather_to_first(receipt);
    world.on_first([&] { newest_ = folder_->commit(staging, manifest, receipts, attachments); });
  } catch (const SharedError&) {
    if (folder_ != nullptr) folder_->abandon(staging);
    throw;
  }
  world.on_first([&] { folder_->prune(rank_.job.config.loop.save_total_limit); });
}

}  // namespace ballast
