#include <sys/file.h>
#include <sys/resource.h>

#include <cmath>
#include <limits>

#include "checkpoint/inspect.h"
#include "tests/checkpoint/toy_run.h"

namespace ballast::checkpoint {
namespace {

using test::refusal;
using testing::AllOf;
using testing::HasSubstr;

class Shards : public testing::Test {
 protected:
  test::TempFolder folder;
  RunFolder run{folder / "run", false};
};

TEST_F(Shards, ReadBackOnAnyDivision) {
  const std::vector<std::vector<int64_t>> divisions = {
      {1}, {1, 1}, {3, 0, 1}, {0, 5, 1, 1, 9}, std::vector<int64_t>(70, 1)};
  int64_t step = 0;
  for (const auto& shares : divisions) {
    Reader reader(toy::save(run, toy::manifest(++step, {{"w", {11, 13}}, {"norm", {3}}}), shares));
    const size_t open_before = entries_of("/proc/self/fd").size();
    for (const int64_t readers : {1, 2, 3, 200}) {
      for (int64_t rank = 0; rank < readers; ++rank) {
        const int64_t first = 143 * rank / readers;
        const int64_t count = 143 * (rank + 1) / readers - first;
        ASSERT_EQ(toy::read(reader, "w", first, count), toy::values("w", step, first, count));
      }
    }
    EXPECT_EQ(toy::read(reader, "norm", 0, 3), toy::values("norm", step, 0, 3));
    EXPECT_LE(entries_of("/proc/self/fd").size(), open_before + 64);
  }
}

TEST_F(Shards, OnlyTheBlocksThatAreNeededAreRead) {
  constexpr int64_t block = block_bytes / 4;
  const fs::path checkpoint = toy::save(run, toy::manifest(1, {{"w", {2 * block + 10}}}), {15, 1});
  EXPECT_TRUE(toy::holds_its_values(checkpoint));
  Reader reader(checkpoint);
  EXPECT_EQ(toy::read(reader, "w", block - 2, 5), toy::values("w", 1, block - 2, 5));

  toy::spoil_weight(checkpoint, "w", 1);
  Reader again(checkpoint);
  fs::remove(checkpoint / "rank-00001.h5");
  EXPECT_EQ(toy::read(again, "w", block, 9), toy::values("w", 1, block, 9));
  EXPECT_THAT(refusal([&] { toy::read(again, "w", block - 1, 1); }), HasSubstr("rank-00000.h5 is damaged: the block"));
}

TEST_F(Shards, OptimizerStateHasItsOwnTypeAndSizeAndTheManifestComesBack) {
  Manifest manifest = toy::manifest(7);
  manifest.requested = false;
  manifest.position = {7, 90, 1024, 5, 0.1 + 0.2};
  manifest.run.base_type = NumberType::bf16;
  manifest.run.settings = {{"checksum", "a \"checksum\": é"}};
  const fs::path staging = run.begin_save(7);
  auto receipts = toy::write_shards(staging, manifest);
  const std::vector codes = {std::byte{0xFF}, std::byte{0xFF}, std::byte{0xFF}, std::byte{0x7F}, std::byte{9}};
  const HeldRange range{{"w", "codes", ElementType::u8, 5}, 0, 5, [&](int64_t, int64_t) { return std::span(codes); }};
  receipts.push_back(write_shard(staging, 2, "run-a", 7, std::span(&range, 1)));
  receipts.push_back(write_shard(staging, 3, "run-a", 7, {}));

  Reader reader(run.commit(staging, manifest, receipts, {}));
  std::vector<std::byte> tail(2);
  reader.read("w", "codes", 3, tail);
  EXPECT_EQ(tail, std::vector(codes.begin() + 3, codes.end()));
  EXPECT_THAT(refusal([&] { reader.read("w", "codes", 4, tail); }), HasSubstr("holds 5 elements"));
  EXPECT_THAT(refusal([&] { reader.read("w", "exp_avg", 0, tail); }), HasSubstr("holds no exp_avg of w"));
  EXPECT_TRUE(reader.verify().empty());
  const auto& [info, position, requested, resumed_from] = reader.manifest();
  EXPECT_EQ(std::tie(position.total_steps, position.loss_scale, position.steps_since_overflow, position.eval_loss),
            std::tuple(90, 1024, 5, 0.1 + 0.2));
  EXPECT_EQ(std::tie(info.base_type, info.settings, requested),
            std::tuple(NumberType::bf16, manifest.run.settings, false));
}

TEST_F(Shards, NumbersThatAreNotFiniteAreRefused) {
  for (const float bad : {std::nanf(""), -std::numeric_limits<float>::infinity()}) {
    const std::vector<float> numbers = {1, std::numeric_limits<float>::max(), bad};
    const HeldRange range{{"w", "exp_avg", ElementType::f32, 3}, 0, 3, [&](int64_t, int64_t) {
                            return std::as_bytes(std::span(numbers));
                          }};
    EXPECT_THAT(toy::failure([&] { write_shard(folder.path(), 0, "run-a", 1, std::span(&range, 1)); }),
                HasSubstr("exp_avg of w holds a number that isn't finite"));
  }
}

TEST_F(Shards, Row17EveryFlippedByteOfAShardIsNamed) {
  const fs::path checkpoint = toy::save(run, toy::manifest(1));
  const fs::path shard = checkpoint / "rank-00001.h5";
  for (int64_t offset = 0; offset < static_cast<int64_t>(fs::file_size(shard)); ++offset) {
    toy::flip(shard, offset, 1 << (offset % 8));
    ASSERT_THAT(refusal([&] { toy::holds_its_values(checkpoint); }), HasSubstr(text_of(shard))) << offset;
    toy::flip(shard, offset, 1 << (offset % 8));
  }
  EXPECT_TRUE(toy::holds_its_values(checkpoint));
}

TEST_F(Shards, Row17EveryFlippedByteOfTheManifestIsNamed) {
  const fs::path checkpoint = toy::save(run, toy::manifest(1));
  const fs::path manifest = checkpoint / "manifest.json";
  for (int64_t offset = 0; offset < static_cast<int64_t>(fs::file_size(manifest)); ++offset) {
    toy::flip(manifest, offset, 1 << (offset % 8));
    ASSERT_THAT(refusal([&] { Reader{checkpoint}; }), HasSubstr(text_of(manifest))) << offset;
    toy::flip(manifest, offset, 1 << (offset % 8));
  }
}

TEST_F(Shards, Row17AMissingShortOrForeignShardIsNamed) {
  RunFolder other_run(folder / "other", false);
  Manifest other = toy::manifest(2);
  other.run.id = "run-b";
  const fs::path foreign = toy::save(other_run, other);
  const fs::path earlier = toy::save(run, toy::manifest(1));
  const fs::path checkpoint = toy::save(run, toy::manifest(2));
  const fs::path shard = checkpoint / "rank-00001.h5";
  const std::string whole = read_bytes(shard);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "is empty"},
      {whole.substr(0, whole.size() - 1), "is truncated"},
      {whole + "x", "is too long"},
      {std::string(whole.size(), '\0'), "is damaged"},
      {read_bytes(foreign / "rank-00001.h5"), "belongs to another run: run-b"},
      {read_bytes(earlier / "rank-00001.h5"), "belongs to another step: 1"},
      {read_bytes(checkpoint / "rank-00000.h5"), "belongs to another rank: 0"}};
  for (const auto& [contents, message] : cases) {
    File::create(shard).write(contents);
    EXPECT_THAT(refusal([&] { toy::holds_its_values(checkpoint); }), HasSubstr(text_of(shard) + " " + message));
  }
  fs::remove(shard);
  EXPECT_THAT(refusal([&] { Reader{checkpoint}; }), HasSubstr(text_of(shard) + " is missing"));
}

TEST_F(Shards, AManifestSurvivesWindowsLineEndings) {
  const fs::path checkpoint = toy::save(run, toy::manifest(1));
  std::string text = "\xEF\xBB\xBF";
  for (const char c : read_bytes(checkpoint / "manifest.json")) text += c == '\n' ? "\r\n" : std::string(1, c);
  File::create(checkpoint / "manifest.json").write(text);
  EXPECT_TRUE(toy::holds_its_values(checkpoint));
}

// The fixture is never written again: it is what a released Ballast left on someone's disk.
TEST_F(Shards, Version1StillOpens) {
  const fs::path checkpoint = fs::path(FIXTURES) / "version-1";
  EXPECT_TRUE(toy::holds_its_values(checkpoint));
  Reader reader(checkpoint);
  EXPECT_TRUE(reader.verify().empty());
  const auto& [info, position, requested, resumed_from] = reader.manifest();
  EXPECT_EQ(std::tie(position.step, position.loss_scale, position.eval_loss), std::tuple(120, 1024, 1.25));
  EXPECT_EQ(std::tie(info.adapter->rank, info.adapter->alpha, info.base_type), std::tuple(2, 4, NumberType::bf16));
  std::vector<std::byte> codes(3);
  reader.read(info.tensors.at(0).name, "codes", 0, codes);
  EXPECT_EQ(codes, (std::vector{std::byte{1}, std::byte{2}, std::byte{3}}));
}

TEST_F(Shards, ANewerFormatIsRefusedByName) {
  const fs::path checkpoint = toy::save(run, toy::manifest(1));
  File::create(checkpoint / "manifest.json").write(R"({"format": "ballast-checkpoint", "version": 2})");
  EXPECT_THAT(refusal([&] { Reader{checkpoint}; }), HasSubstr("format version 2"));
  EXPECT_THAT(refusal([&] { check_run_folder(folder / "run", false); }), HasSubstr("format version 2"));
}

TEST_F(Shards, Row18AFullDiskIsAFailureThatNamesTheFile) {
  const fs::path older = toy::save(run, toy::manifest(1));
  const fs::path staging = run.begin_save(2);
  fs::create_symlink("/dev/full", staging / "rank-00001.h5");
  testing::internal::CaptureStderr();
  const std::string message = toy::failure([&] { toy::write_shards(staging, toy::manifest(2)); });
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_THAT(message, AllOf(HasSubstr("rank-00001.h5"), HasSubstr("No space left")));
  run.abandon(staging);
  EXPECT_FALSE(fs::exists(staging));
  EXPECT_TRUE(toy::holds_its_values(older));
  EXPECT_TRUE(toy::holds_its_values(toy::save(run, toy::manifest(2))));
}

TEST_F(Shards, Row18ALimitOnFileSizeIsAFailureAndNotASignal) {
  const fs::path staging = run.begin_save(1);
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{3000, before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  const std::string message = toy::failure([&] { toy::write_shards(staging, toy::manifest(1)); });
  setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_THAT(message, AllOf(HasSubstr("rank-00000.h5"), HasSubstr("ulimit -f")));
}

// A lock that someone else holds fails HDF5's flock, as a file system without locks does.
TEST_F(Shards, Row20NoFileIsEverLocked) {
  const fs::path staging = run.begin_save(1);
  const File shard = File::create(staging / "rank-00000.h5");
  ASSERT_EQ(flock(shard.descriptor(), LOCK_EX), 0);
  const auto receipts = toy::write_shards(staging, toy::manifest(1));
  EXPECT_TRUE(toy::holds_its_values(run.commit(staging, toy::manifest(1), receipts, {})));
}

TEST_F(Shards, InspectionReportsWhatIsHeldAndWhatIsDamaged) {
  const fs::path checkpoint = toy::save(run, toy::manifest(3));
  const Inspection whole = inspect(folder / "run", true);
  EXPECT_TRUE(whole.whole);
  EXPECT_THAT(whole.text, AllOf(HasSubstr("3 of 100"), HasSubstr("38 parameters")));
  EXPECT_THAT(whole.json, AllOf(HasSubstr("\"whole\": true"), HasSubstr("\"shards\": 2")));

  toy::spoil_weight(checkpoint, "w", 3);
  File::create(checkpoint / "config.yaml").write("edited");
  EXPECT_TRUE(inspect(checkpoint, false).whole);
  const Inspection damaged = inspect(checkpoint, true);
  EXPECT_FALSE(damaged.whole);
  EXPECT_THAT(damaged.text, AllOf(HasSubstr("rank-00000.h5 is damaged"), HasSubstr("config.yaml has changed")));
  fs::remove(checkpoint / "manifest.json");
  EXPECT_THAT(inspect(checkpoint, false).json, HasSubstr("manifest.json is missing"));
  EXPECT_THAT(refusal([&] { inspect(folder.path(), false); }), HasSubstr("holds no checkpoint"));
}

}  // namespace
}  // namespace ballast::checkpoint
