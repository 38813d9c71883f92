#include "trainer/model/architecture.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "trainer/families/registry.h"
#include "trainer/model/rotary_spellings.h"

namespace ballast {
namespace {

NumberType weight_type_of(const JsonSettings& config) {
  const auto stated = [](const JsonSettings& place, const std::string& otherwise) {
    return place.text("dtype", place.text("torch_dtype", otherwise));
  };
  // The only quantised weights that are read are gpt-oss's, whose config names no type.
  const std::string usual = config.is_on("quantization_config") ? "bfloat16" : "float32";
  const std::string name = stated(config, stated(config.section("text_config"), usual));
  if (name == "bfloat16") return NumberType::bf16;
  return name == "float16" ? NumberType::fp16 : NumberType::fp32;
}

bool declares_alike(const Declared& one, const Declared& other) {
  const auto is_same = [](const DeclaredTensor& a, const DeclaredTensor& b) {
    return a.name == b.name && a.shape == b.shape;
  };
  return one.settings == other.settings && std::ranges::equal(one.tensors, other.tensors, is_same);
}

// A field is replaced whole, as in Axolotl. Only the configs of a model's parts are merged, field by field.
void apply_overrides(Json& config, const Json& overrides) {
  make_way_for_rotary(config, overrides);
  for (const auto& [key, value] : overrides.items()) {
    if (is_among("text_config vision_config", key) && value.is_object() && config[key].is_object()) {
      apply_overrides(config[key], value);
    } else {
      config[key] = value;
    }
  }
}

}  // namespace

Architecture::Architecture(Design design, int64_t sequence_len)
    : design_(std::move(design)),
      sequence_len_(sequence_len),
      vocab_size_(design_.vocab_size),
      parts_(design_.blocks.size() + 2) {
  using enum BlockSettings::Place;
  int64_t layer = -1;
  for (auto part = parts_.begin() + 1; Block& block : design_.blocks) {
    layer += block.place() == own_layer ? 1 : 0;
    part->name = block.place() == body
                     ? "the layers' embeddings"
                     : fmt::format("{}block {}", block.place() == same_layer ? "the router of " : "", layer);
    block.declare({*part++,
                   {hidden_size(), sequence_len, rotaries_, carried_},
                   block.place() == body ? design_.body + "." : fmt::format("{}.{}.", blocks_module(), layer)});
  }
  declare_ends();
}

void Architecture::declare_ends() {
  const Declarations::Model model{hidden_size(), sequence_len_, rotaries_, carried_};
  parts_.front() = parts_.back() = {};
  embedding_ = Embedding({parts_.front(), model, design_.body + "."}, design_.embedding, {vocab_size_, hidden_size()});
  head_.emplace(Declarations(parts_.back(), model, ""),
                Norm(design_.body + "." + design_.final_norm_module, design_.final_norm), design_.head, vocab_size_);
}

void Architecture::grow_vocabulary(int64_t size) {
  vocab_size_ = std::max(vocab_size_, size);
  declare_ends();
}

void Architecture::use_other_head_name() {
  if (other_name(head_module() + ".") != "lm_head.") return;
  design_.head.module = "lm_head";
  declare_ends();
}

std::vector<std::string> Architecture::modules(DeclaredTensor::Kind kind) const {
  std::vector<std::string> names;
  for (const Declared& part : parts_)
    for (const DeclaredTensor& tensor : part.tensors)
      if (tensor.kind == kind && (names.empty() || names.back() != tensor.module())) names.push_back(tensor.module());
  return names;
}

int64_t Architecture::mixtures() const {
  return std::ranges::count_if(parts_, [](const Declared& part) { return part.experts > 0; });
}

int64_t Architecture::experts() const { return std::ranges::max_element(parts_, {}, &Declared::experts)->experts; }

bool Architecture::uses_mixing_kernels() const { return std::ranges::any_of(parts_, &Declared::uses_mixing_kernels); }

std::string_view Architecture::needs_whole_rows() const {
  return std::ranges::max_element(parts_, {}, &Declared::needs_whole_rows)->needs_whole_rows;
}

bool Architecture::passes_through(const std::string& name) const {
  const auto starts = [&](const std::string& start) { return name.starts_with(start); };
  return std::ranges::any_of(design_.other_models, starts) || std::ranges::any_of(design_.unused, starts);
}

std::string Architecture::other_name(const std::string& name) const {
  for (const auto& [own, other] : design_.other_names)
    if (name.starts_with(own)) return other + name.substr(own.size());
  return name;
}

bool computes_alike(Architecture one, Architecture other) {
  one.grow_vocabulary(other.vocab_size());
  other.grow_vocabulary(one.vocab_size());
  return one.design().tied_embeddings == other.design().tied_embeddings && one.rotaries() == other.rotaries() &&
         one.design().balance_weight == other.design().balance_weight &&
         std::ranges::equal(one.parts(), other.parts(), declares_alike);
}

Json overridden_config(const fs::path& model_folder, const std::string& overrides) {
  Json config = read_json_object(model_folder / "config.json");
  if (!overrides.empty()) apply_overrides(config, parse_json(overrides, "model_config"));
  return config;
}

ModelConfig read_model_config(const fs::path& model_folder, int64_t sequence_len, const std::string& overrides) {
  const std::string origin = text_of(model_folder / "config.json") + (overrides.empty() ? "" : ", with `model_config`");
  return {JsonSettings(origin, overridden_config(model_folder, overrides)), sequence_len, false};
}

Design read_design(const ModelConfig& config) {
#define BALLAST_ENTRY(name) {#name, families::name},
  const std::map<std::string, Design (*)(const ModelConfig&)> registry{BALLAST_FAMILIES(BALLAST_ENTRY)};
#undef BALLAST_ENTRY
  const auto family = registry.find(config.text("model_type"));
  if (family == registry.end())
    config.refuse("model_type",
                  fmt::format("isn't a supported family: {} are", fmt::join(std::views::keys(registry), ", ")));
  const bool is_mxfp4 =
      family->first == "gpt_oss" && config.section("quantization_config").text("quant_method", "") == "mxfp4";
  if (config.is_on("quantization_config") && !is_mxfp4)
    config.refuse("quantization_config",
                  "marks weights that are quantised already. Use the original model, with `adapter: qlora`");
  return family->second(config);
}

Architecture read_architecture(const fs::path& model_folder, int64_t sequence_len, const std::string& overrides) {
  const ModelConfig config = read_model_config(model_folder, sequence_len, overrides);
  Architecture model(read_design(config), sequence_len);
  model.weight_type = weight_type_of(config);
  return model;
}

}  // namespace ballast
