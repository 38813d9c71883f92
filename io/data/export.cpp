#include "io/data/export.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>

#include "io/error.h"
#include "io/leftovers.h"
#include "io/tokenizer/tokenizer.h"

namespace ballast {
namespace {

constexpr size_t flush_bytes = size_t{1} << 20;

void write_lines(const Split& split, const File& file) {
  std::string text;
  for (int64_t index = 0; index < split.sample_count(); ++index) {
    for (const Sample& sample : halves_of(split.sample(index))) {
      std::vector<int32_t> labels(sample.labels.begin(), sample.labels.end());
      if (sample.is_rejected()) labels.front() = untrained_label;
      text += fmt::format("{{\"input_ids\":[{}],\"labels\":[{}]{}}}\n", fmt::join(sample.ids, ","),
                          fmt::join(labels, ","), sample.is_rejected() ? R"(,"rejected":true)" : "");
    }
    if (text.size() < flush_bytes) continue;
    file.write(text);
    text.clear();
  }
  file.write(text);
}

// Data must not be able to send commands to the terminal.
std::string printable(std::string_view text) {
  std::string shown;
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    if ((code < 0x20 && c != '\n' && c != '\t') || code == 0x7F) {
      shown += fmt::format("\\x{:02x}", code);
    } else {
      shown += c;
    }
  }
  return shown;
}

// Decoding drops a space at the very start, so a run of tokens is decoded together with the token before it.
std::string text_of_run(std::span<const int32_t> ids, size_t begin, size_t end, const Tokenizer& tokenizer) {
  if (begin > 0) {
    const std::string before = tokenizer.decode(ids.subspan(begin - 1, 1));
    const std::string both = tokenizer.decode(ids.subspan(begin - 1, end - begin + 1));
    if (both.starts_with(before)) return both.substr(before.size());
  }
  return tokenizer.decode(ids.subspan(begin, end - begin));
}

std::string show_sample(const Sample& sample, const std::optional<Tokenizer>& tokenizer, bool colour) {
  const auto is_trained = [&](size_t at) { return at > 0 && sample.labels[at] != untrained_label; };
  std::string shown;
  for (size_t begin = 0, end = 0; begin < sample.ids.size(); begin = end) {
    while (end < sample.ids.size() && is_trained(end) == is_trained(begin)) ++end;
    const std::string run = tokenizer ? printable(text_of_run(sample.ids, begin, end, *tokenizer))
                                      : fmt::format("{}", fmt::join(sample.ids.subspan(begin, end - begin), " "));
    if (!tokenizer && begin > 0) shown += ' ';
    if (!is_trained(begin)) {
      shown += run;
    } else {
      shown += colour ? fmt::format("\x1B[1;32m⟦{}⟧\x1B[0m", run) : fmt::format("⟦{}⟧", run);
    }
  }
  return shown.ends_with('\n') ? shown : shown + '\n';
}

// Pre-tokenised data needs none, so one that can't be read is no error for it.
std::optional<Tokenizer> tokenizer_for_showing(const DataConfig& data, const fs::path& model_folder) {
  try {
    return Tokenizer::of_model(model_folder, data.tokens);
  } catch (const InputError&) {
    if (needs_tokenizer(data)) throw;
    return std::nullopt;
  }
}

}  // namespace

std::string show_samples(const PreparedData& data, const Config& config, const fs::path& model_folder, int64_t count,
                         bool colour) {
  if (count <= 0) return "";
  const std::optional<Tokenizer> tokenizer = tokenizer_for_showing(config.data, model_folder);
  std::string shown = "Trained tokens are between ⟦ and ⟧.\n";
  for (int64_t index = 0; index < std::min(count, data.train.sample_count()); ++index) {
    for (const Sample& sample : halves_of(data.train.sample(index))) {
      const auto untrained = std::ranges::count(sample.labels.subspan(1), untrained_label);
      std::string verdict;
      if (config.data.has_pairs()) verdict = sample.is_rejected() ? ", rejected" : ", chosen";
      if (config.data.preference == Preference::kto) verdict = sample.is_rejected() ? ", undesirable" : ", desirable";
      shown +=
          fmt::format("\n--- {} {} of {}{}: {} tokens, {} trained\n{}", config.data.has_pairs() ? "Pair" : "Sample",
                      index + 1, data.train.sample_count(), verdict, sample.ids.size(),
                      std::ssize(sample.ids) - 1 - untrained, show_sample(sample, tokenizer, colour));
    }
  }
  return shown;
}

void export_samples(const Split& split, const fs::path& path) {
  if (fs::is_directory(path) || !path.has_filename()) {
    throw InputError("cannot export to {}, which is a folder. Name a file.", text_of(path));
  }
  if (fs::is_other(path)) {  // a pipe or a terminal, which renaming would replace
    write_lines(split, File::append(path));
    return;
  }
  const fs::path destination = fs::weakly_canonical(fs::absolute(path));
  make_folders(destination.parent_path());
  const TemporaryFolder staging(destination);
  const File file = File::create(staging.path() / destination.filename());
  write_lines(split, file);
  file.sync();
  fs::rename(file.path(), destination);
  sync_path(destination.parent_path());
}

}  // namespace ballast
