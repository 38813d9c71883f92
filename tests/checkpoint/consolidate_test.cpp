#include "checkpoint/consolidate.h"

#include <algorithm>
#include <cmath>

#include "tests/checkpoint/toy_run.h"

namespace ballast::checkpoint {
namespace {

using test::refusal;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

const std::string projection = "model.layers.0.self_attn.q_proj";
const std::string embedding = "model.embed_tokens.weight";
constexpr int64_t rank = 3;

std::string lora_name(const std::string& module, char matrix) {
  return fmt::format("base_model.model.{}.lora_{}.weight", module, matrix);
}

std::vector<float> tensor_in(const WeightFiles& files, const std::string& name) {
  std::vector<float> numbers(element_count(files.shape(name)));
  files.read(name, 0, std::as_writable_bytes(std::span(numbers)), NumberType::fp32);
  return numbers;
}

// Step 0's values stand for the base model's.
std::string write_base(const fs::path& folder, const std::vector<TensorInfo>& tensors, int64_t step = 0) {
  std::vector<TensorSource> sources;
  sources.reserve(tensors.size());
  for (const TensorInfo& tensor : tensors) {
    sources.push_back({tensor.name, tensor.shape, NumberType::fp32, [&](int64_t first, std::span<float> into) {
                         std::ranges::copy(toy::values(tensor.name, step, first, std::ssize(into)), into.begin());
                       }});
  }
  make_folders(folder);
  write_model_weights(folder, sources);
  File::create(folder / "config.json")
      .write(
          R"({"model_type": "llama", "torch_dtype": "float16", "tie_word_embeddings": true, "quantization_config": {},
              "vocab_size": 9, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1})");
  for (const char* name : {"tokenizer.json", "chat_template.jinja", "README.md"})
    File::create(folder / name).write(name);
  return WeightFiles::of_model(folder).fingerprint();
}

class Consolidation : public testing::Test {
 protected:
  Manifest adapter_manifest(int64_t step, const std::string& module = projection,
                            const Shape& shape = {5, 1030}) const {
    Manifest manifest =
        toy::manifest(step, {{lora_name(module, 'A'), {rank, shape[1]}}, {lora_name(module, 'B'), {shape[0], rank}}});
    manifest.run.base_model = base;
    manifest.run.base_fingerprint = fingerprint;
    manifest.run.adapter = AdapterInfo{.rank = rank, .alpha = 6, .target_modules = {"q_proj", "lm_head"}};
    return manifest;
  }

  fs::path save(const Manifest& manifest) {
    return toy::save(run, manifest, {2, 1, 4}, {"seed: 1\n", read_model_files(base)});
  }

  // The largest distance of a merged weight from W + scale * B * A in double precision.
  static double merge_error(const fs::path& model, const std::string& module, const std::string& origin, int64_t step,
                            double scale) {
    const WeightFiles files = WeightFiles::of_model(model);
    const std::vector<float> merged = tensor_in(files, module + ".weight");
    const int64_t columns = files.shape(module + ".weight")[1];
    const auto a = toy::values(lora_name(module, 'A'), step, 0, rank * columns);
    const auto b = toy::values(lora_name(module, 'B'), step, 0, rank * std::ssize(merged) / columns);
    double worst = 0;
    for (int64_t at = 0; at < std::ssize(merged); ++at) {
      double expected = toy::value(origin, 0, at);
      for (int64_t k = 0; k < rank; ++k) expected += scale * b[at / columns * rank + k] * a[k * columns + at % columns];
      worst = std::max(worst, std::abs(merged[at] - expected));
    }
    return worst;
  }

  test::TempFolder folder;
  fs::path base = folder / "base";
  fs::path out = folder / "out";
  std::vector<TensorInfo> tensors = {{embedding, {9, 4}}, {projection + ".weight", {5, 1030}}};
  std::string fingerprint = write_base(base, tensors);
  RunFolder run{folder / "run", false};
};

TEST_F(Consolidation, Row21AnAdapterHasEveryTensorInFullFromACopiedFolder) {
  const Manifest manifest = adapter_manifest(4);
  fs::copy(save(manifest), folder / "copy", fs::copy_options::recursive);
  fs::remove_all(base);
  consolidate({folder / "copy", out});
  EXPECT_THAT(toy::names_in(out), ElementsAre("README.md", "adapter_config.json", "adapter_model.safetensors",
                                              "ballast.json", "chat_template.jinja", "tokenizer.json"));
  EXPECT_THAT(read_bytes(out / "adapter_config.json"), AllOf(HasSubstr("\"r\": 3,"), HasSubstr("\"lora_alpha\": 6,")));
  for (const fs::path& adapter : {out, folder / "copy/adapter"}) {
    const WeightFiles files = WeightFiles::of_file(adapter / "adapter_model.safetensors");
    for (const auto& [name, shape] : manifest.run.tensors) {
      EXPECT_EQ(files.shape(name), shape);
      EXPECT_EQ(tensor_in(files, name), toy::values(name, 4, 0, element_count(shape)));
    }
  }
}

TEST_F(Consolidation, Row21ASaveWithAGapAnOverlapOrAnEmptyTensorIsNotCommitted) {
  const Manifest manifest = toy::manifest(1);
  const fs::path staging = run.begin_save(1);
  const auto halves = toy::write_shards(staging, manifest, {1, 1});
  const auto whole = toy::write_shards(staging, manifest, {0, 0, 1});
  const auto commit = [&](const std::vector<TensorInfo>& listed, const std::vector<std::string>& receipts) {
    return toy::failure([&] { run.commit(staging, toy::manifest(1, listed), receipts, {}); });
  };
  EXPECT_THAT(commit(manifest.run.tensors, {halves[0]}), HasSubstr("no rank saved element 1 of weight of norm"));
  EXPECT_THAT(commit(manifest.run.tensors, {halves[1]}), HasSubstr("no rank saved element 0"));
  EXPECT_THAT(commit(manifest.run.tensors, {halves[0], halves[1], whole[2]}), HasSubstr("two ranks saved"));
  EXPECT_THAT(commit({{"w", {5, 7}}, {"norm", {3}}, {"v", {2}}}, halves), HasSubstr("no rank saved the weights of v"));
  EXPECT_THAT(commit({{"w", {5, 8}}, {"norm", {3}}}, halves), HasSubstr("w has the shape [5, 8]"));
  EXPECT_THAT(commit({{"w", {5, 7}}}, halves), HasSubstr("norm, which is not a tensor of the run"));
  EXPECT_THAT(commit(manifest.run.tensors, toy::write_shards(staging, toy::manifest(2))),
              HasSubstr("written for step 2"));
  EXPECT_TRUE(list_checkpoints(folder / "run").empty());
}

TEST_F(Consolidation, Row21MatricesThatPeftWouldIgnoreAreRefused) {
  std::vector<Manifest> manifests(3, adapter_manifest(1));
  manifests[0].run.tensors.pop_back();
  manifests[1].run.adapter->rank = 4;
  manifests[2].run.adapter->target_modules = {"proj"};
  EXPECT_THAT(refusal([&] { save(manifests[0]); }), HasSubstr("only one of the two"));
  EXPECT_THAT(refusal([&] { save(manifests[1]); }), HasSubstr("rank of 4"));
  EXPECT_THAT(refusal([&] { save(manifests[2]); }), HasSubstr("target modules"));
}

TEST_F(Consolidation, AFullModelIsExactInFp32AndItsConfigNamesItsType) {
  const fs::path checkpoint = save(toy::manifest(2, tensors));
  run.write_final(checkpoint);
  const WeightFiles exact = WeightFiles::of_model(folder / "run/final");
  EXPECT_THAT(exact.names(), ElementsAre(embedding, projection + ".weight"));
  EXPECT_EQ(tensor_in(exact, projection + ".weight"), toy::values(projection + ".weight", 2, 0, 5150));

  consolidate({.source = checkpoint, .output = out, .type = NumberType::bf16});
  EXPECT_EQ(WeightFiles::of_model(out).type(embedding), NumberType::bf16);
  EXPECT_THAT(read_bytes(out / "config.json"),
              AllOf(HasSubstr(R"("torch_dtype": "bfloat16")"), HasSubstr(R"("dtype": "bfloat16")"),
                    Not(HasSubstr("quantization"))));
}

TEST_F(Consolidation, RoundingGivesTheSameBytesFromAnyShards) {
  const Shape shape = {1021, 1031};  // more than one piece
  fingerprint = write_base(base, {{embedding, {9, 4}}, {projection + ".weight", shape}});
  int count = 0;
  for (const Manifest& manifest : {toy::manifest(1, {{embedding, shape}}), adapter_manifest(1, projection, shape)}) {
    for (const NumberType type : {NumberType::bf16, NumberType::fp16}) {
      const auto bytes_from = [&](const std::vector<int64_t>& shares, Rounding rounding = Rounding::stochastic) {
        RunFolder own(folder / fmt::format("run-{}", ++count), false);
        const fs::path output = folder / fmt::format("out-{}", count);
        consolidate({.source = toy::save(own, manifest, shares, {"seed: 1\n", read_model_files(base)}),
                     .output = output,
                     .merge = true,
                     .type = type,
                     .rounding = rounding});
        return read_bytes(output / "model.safetensors");
      };
      const std::string from_one = bytes_from({1});
      EXPECT_TRUE(bytes_from({2, 0, 1, 4, 9}) == from_one);
      EXPECT_TRUE(bytes_from({1}, Rounding::nearest) != from_one);
    }
  }
}

TEST_F(Consolidation, AMergeAddsTheScaledProductAcrossPiecesAndTiles) {
  const Shape shape = {1021, 1031};  // more than one piece, which ends within a row
  fingerprint = write_base(base, {{embedding, {9, 4}}, {projection + ".weight", shape}});
  consolidate({save(adapter_manifest(1, projection, shape)), out, true});
  EXPECT_LT(merge_error(out, projection, projection + ".weight", 1, 2), 2e-6);
  EXPECT_EQ(tensor_in(WeightFiles::of_model(out), embedding), toy::values(embedding, 0, 0, 36));
}

TEST_F(Consolidation, AMergeHonoursRsLoraAndUntiesAnAdaptedHead) {
  Manifest manifest = adapter_manifest(1, "lm_head", {9, 4});
  manifest.run.adapter->rank_stabilized = true;
  consolidate({save(manifest), out, true});
  EXPECT_LT(merge_error(out, "lm_head", embedding, 1, 6 / std::sqrt(3.0)), 2e-6);
  EXPECT_EQ(tensor_in(WeightFiles::of_model(out), embedding), toy::values(embedding, 0, 0, 36));
  EXPECT_THAT(read_bytes(out / "config.json"), HasSubstr(R"("tie_word_embeddings": false)"));
}

TEST_F(Consolidation, AMergeLeavesOutAStoredCausalMask) {
  tensors.push_back({"transformer.h.0.attn.masked_bias", {1}});
  fingerprint = write_base(base, tensors);
  consolidate({save(adapter_manifest(1)), out, true});
  EXPECT_THAT(WeightFiles::of_model(out).names(), ElementsAre(embedding, projection + ".weight"));
}

TEST_F(Consolidation, AMergeNeedsTheWeightsThatWereTrainedOn) {
  const fs::path checkpoint = save(adapter_manifest(1));
  fs::rename(base, folder / "moved");
  write_base(folder / "other", tensors, 5);
  EXPECT_THAT(refusal([&] { consolidate({checkpoint, out, true}); }), HasSubstr("--base-model"));
  EXPECT_THAT(refusal([&] { consolidate({checkpoint, out, true, folder / "other"}); }),
              HasSubstr("doesn't have the weights"));
  consolidate({checkpoint, out, true, folder / "moved"});
  EXPECT_LT(merge_error(out, projection, projection + ".weight", 1, 2), 2e-6);
}

TEST_F(Consolidation, AResultThatOverflowsFp16IsRefused) {
  Manifest manifest = adapter_manifest(1);
  manifest.run.adapter->alpha = 1e7;
  EXPECT_THAT(refusal([&] { consolidate({save(manifest), out, true, "", NumberType::fp16}); }),
              HasSubstr("too large for fp16"));
}

TEST_F(Consolidation, Row17ARunsFolderGivesItsNewestWholeCheckpoint) {
  save(toy::manifest(1, tensors));
  const fs::path damaged = save(toy::manifest(2, tensors));
  toy::spoil_weight(damaged, embedding, 2);
  EXPECT_THAT(refusal([&] { consolidate({damaged, out}); }), HasSubstr("rank-00000.h5 is damaged"));
  EXPECT_THAT(toy::names_in(folder.path()), ElementsAre("base", "run"));

  testing::internal::CaptureStderr();
  consolidate({folder / "run", out});
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("checkpoint-2/rank-00000.h5 is damaged"));
  EXPECT_EQ(tensor_in(WeightFiles::of_model(out), embedding), toy::values(embedding, 1, 0, 36));
}

TEST_F(Consolidation, NoOtherFileIsEverReplaced) {
  const fs::path first = save(adapter_manifest(1));
  const auto before = toy::snapshot(base);
  EXPECT_THAT(refusal([&] { consolidate({first, base}); }), HasSubstr("already exists"));
  EXPECT_EQ(toy::snapshot(base), before);

  run.write_final(first);
  run.write_final(save(adapter_manifest(2)));
  EXPECT_THAT(read_bytes(folder / "run/final/ballast.json"), HasSubstr("\"step\": 2"));
  EXPECT_FALSE(fs::exists(folder / "run/previous-final-1"));
  folder.write("run/final/README.md", "my model card");
  run.write_final(first);
  EXPECT_EQ(read_bytes(folder / "run/previous-final-1/README.md"), "my model card");
}

}  // namespace
}  // namespace ballast::checkpoint
