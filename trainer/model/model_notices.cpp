#include "trainer/model/model_notices.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "io/error.h"
#include "io/log.h"
#include "io/tokenizer/tokenizer.h"
#include "trainer/model/adapter.h"
#include "trainer/model/adapter_notices.h"
#include "trainer/model/adapter_variants.h"
#include "trainer/model/config_fields.h"
#include "trainer/model/lookalike_rows.h"

namespace ballast {
namespace {

constexpr size_t compared_tokens = 256;
constexpr size_t shown_tokens = 5;

// Under older rules, what `check` refuses is only reported.
template <typename Check>
void report_refusal(const Check& check) {
  try {
    check();
  } catch (const InputError& error) {
    log::warning("This run goes on as it began. A fresh run would be refused: {}", error.what());
  }
}

void report_settings(const Architecture& model, const Config& config, const ModelSources& sources) {
  report_refusal([&] {
    const std::vector<std::string> unknown = check_config_fields(sources.model, config);
    if (!unknown.empty())
      log::warning(
          "{}: these fields are ignored, as transformers ignores them for this family: {}. A model that depends on "
          "them would be trained wrongly.",
          text_of(sources.model / "config.json"), fmt::join(unknown, ", "));
  });
  if (config.data.rules != Rules::first_release) return;
  if (!sources.adapter.empty()) report_refusal([&] { check_adapter(model, sources.adapter); });
  if (!model.new_tokens.empty() && model.new_tokens.begin()->first < model.stored_vocab_size())
    log::warning(
        "This run began with the model's spare rows for its added tokens, such as {:?}, and goes on with them. A fresh "
        "run would start those rows as the mean of the others.",
        model.new_tokens.begin()->second);
}

// Of large data it reads stretches from all over, because what is read stays resident.
std::vector<int64_t> count_labels(const Split& data, int64_t vocab_size) {
  constexpr int64_t most_labels = int64_t{1} << 22;
  const int64_t stretches = data.token_count() > most_labels ? 256 : 1;
  std::vector<int64_t> counts(static_cast<size_t>(vocab_size));
  for (int64_t stretch = 0; stretch < stretches; ++stretch) {
    const int64_t end = (stretch + 1) * data.sample_count() / stretches;
    int64_t left = most_labels / stretches;
    for (int64_t index = stretch * data.sample_count() / stretches; index < end && left > 0; ++index) {
      const std::span<const int32_t> labels = data.sample(index).labels;
      for (const int32_t label : labels.subspan(1))
        if (label >= 0 && label < vocab_size) ++counts[label];
      left -= std::ssize(labels);
    }
  }
  return counts;
}

// The tokenizer's added tokens come first, as they are the ones that a base model may never have seen.
std::vector<int32_t> most_trained(const std::vector<int64_t>& counts, const std::optional<Tokenizer>& tokenizer) {
  std::vector<int32_t> ids;
  for (int32_t id = 0; id < std::ssize(counts); ++id)
    if (counts[id] > 0) ids.push_back(id);
  std::ranges::stable_sort(ids, std::greater(), [&](int32_t id) { return counts[id]; });
  if (tokenizer) std::ranges::stable_partition(ids, [&](int32_t id) { return tokenizer->is_added(id); });
  ids.resize(std::min(ids.size(), compared_tokens));
  return ids;
}

// Empty if the files aren't those of the model, which training refuses with the details.
std::map<int32_t, int64_t> lookalikes_in_head(const Architecture& model, const Config& config, const fs::path& folder,
                                              const std::vector<int32_t>& ids) {
  try {
    const BaseWeights base(WeightFiles::of_model(folder), model, model.vocab_size(), rows_to_reset(model, config));
    std::string head = base.stored_name(model.head_module() + ".weight");
    if (model.design().tied_embeddings && !base.files().contains(head))
      head = base.stored_name(model.embedding_module() + ".weight");
    if (base.files().shape(head) != Shape{model.stored_vocab_size(), model.hidden_size()}) return {};
    return count_lookalike_rows(base, head, ids);
  } catch (const InputError&) {
    return {};
  }
}

// Ids with the same row of the head get the same probability, whatever the layers before it learn.
void report_unlearnable_tokens(const Architecture& model, const Config& config, const fs::path& folder,
                               const Split& train) {
  if (train.sample_count() == 0 || trains_table(model, config, model.head_module())) return;
  std::optional<Tokenizer> tokenizer;
  if (needs_tokenizer(config.data)) tokenizer = Tokenizer::of_model(folder, config.data.tokens);
  std::vector<int32_t> ids = most_trained(count_labels(train, model.vocab_size()), tokenizer);
  std::erase_if(ids, [&](int32_t id) { return trains_row(model, config, model.head_module(), id); });
  const std::map<int32_t, int64_t> lookalikes = lookalikes_in_head(model, config, folder, ids);
  if (lookalikes.empty()) return;

  std::vector<std::string> shown;
  for (const int32_t id : ids) {
    if (!lookalikes.contains(id) || shown.size() == shown_tokens) continue;
    const std::string text = tokenizer ? fmt::format("{:?}, ", tokenizer->decode(std::span(&id, 1))) : "";
    const int64_t others = lookalikes.at(id);
    shown.push_back(fmt::format("{}id {}, like {} other{}", text, id, others, others == 1 ? "" : "s"));
  }
  if (lookalikes.size() > shown.size()) shown.push_back(fmt::format("and {} more", lookalikes.size() - shown.size()));
  log::warning(
      "{}: {} can't learn some tokens that the data trains, because their frozen rows of the head are nearly the "
      "same as other ids': {}. If one of them ends a turn, the model won't learn to stop. Add `{}`, or start from a "
      "model that was trained with them, such as this one's instruct version.",
      text_of(config.file), config.lora ? "LoRA" : "this job", fmt::join(shown, "; "),
      setting_to_train_rows(model, config));
}

}  // namespace

void give_model_notices(const Architecture& model, const Config& config, const ModelSources& sources,
                        const Split& train) {
  report_settings(model, config, sources);
  if (!model.design().other_models.empty())
    log::info("Only the text model is trained. The tensors for images pass into a full or merged result unchanged.");
  give_adapter_notices(config, sources);
  report_unlearnable_tokens(model, config, sources.model, train);
}

}  // namespace ballast
