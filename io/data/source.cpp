#include "io/data/source.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <set>

#include "io/data/own_files.h"
#include "io/data/saved_dataset.h"
#include "io/data/splits.h"
#include "io/error.h"

namespace ballast {
namespace {

using hub::DatasetFiles;
using Type = DatasetConfig::Type;

// `path: json` and its kin say the format of `data_files`.
std::optional<FileType> format_in_path(const DatasetConfig& dataset) {
  const std::map<std::string, FileType> formats{{"json", FileType::json},
                                                {"csv", FileType::csv},
                                                {"parquet", FileType::parquet},
                                                {"text", FileType::text},
                                                {"arrow", FileType::arrow}};
  const auto found = formats.find(dataset.path);
  return found == formats.end() ? std::nullopt : std::optional(found->second);
}

DataFile data_file(const fs::path& path, const DatasetConfig& dataset) {
  FileType type = type_by_name(path).value_or(FileType::json);
  // No other type can use bare lines, so its .txt file holds JSON.
  if (type == FileType::text && dataset.type != Type::completion && dataset.type != Type::custom) type = FileType::json;
  DataFile file{path, checked_type(path, dataset.file_type.value_or(format_in_path(dataset).value_or(type)))};
  // Any other cell is text, however much it looks like JSON.
  if (dataset.type == Type::pretokenized) file.list_columns = {"input_ids", "labels"};
  if (dataset.type == Type::chat_template || dataset.type == Type::sharegpt) {
    file.list_columns = {dataset.field_messages, dataset.field_tools};
  }
  if (dataset.type == Type::sharegpt) file.list_columns.emplace_back("conversations");
  return file;
}

Names keys_of(const Splits& splits) {
  Names keys;
  for (const auto& split : splits) keys.push_back(split.first);
  return keys;
}

Names splits_named_by(const Names& paths) {
  Names names;
  for (const fs::path path : paths) {
    for (char& c : names.emplace_back(path.filename())) c = static_cast<char>(std::tolower(static_cast<uint8_t>(c)));
  }
  return keys_of(splits_by_name(names));
}

// The first release passed over these in a folder.
bool is_later_format(const fs::path& name) {
  return type_by_name(name) == FileType::arrow || name.extension() == ".zstd";
}

struct Search {
  Rules rules = Rules::current;
  Skip skip = own_files();
};

// Chooses one data set's files. Its errors leave naming the data set to the caller.
class Chooser {
 public:
  Chooser(const DatasetConfig& dataset, const std::string& usual_split, Rules rules)
      : dataset_(dataset),
        rules_(rules),
        usual_split_(usual_split),
        slices_(parse_slices(dataset.split.empty() ? usual_split : dataset.split)) {}

  struct Choice {
    std::vector<Names> files;  // for each slice
    Names left_out;            // data files that are in no split, or in another format
  };

  const std::vector<Slice>& slices() const { return slices_; }

  // Files that the user has listed are one split, which `datasets` calls train.
  Choice of_listed(const Names& files, const std::string& own_split = "") const {
    refuse_subset();
    for (const Slice& slice : slices_) {
      if (slice.split == "train" || slice.split == usual_split_ || slice.split == own_split ||
          splits_named_by(files) == Names{slice.split})
        continue;
      throw InputError("its files are one split, `train`, and there is no `{}`. Change or remove `split`.",
                       slice.split);
    }
    return {.files = std::vector(slices_.size(), files)};
  }

  Choice of_folder(const DatasetFiles& all, bool is_on_hub) const {
    if (!dataset_.data_files.empty())
      return of_listed(listed([&](const auto& one) { return matching(all.names, {one}); }));
    if (SavedDataset::is_layout_of(all.names)) return of_saved(SavedDataset(all));
    refuse_script(all.names);
    const Names data = data_files_among(all.names);
    // Arrow files beside others are mostly a cache of them, so they are read only where the others don't serve.
    Names usual;
    Names later;
    std::ranges::partition_copy(data, std::back_inserter(later), std::back_inserter(usual), is_later_format);
    if (usual.empty() || later.empty() || dataset_.file_type == FileType::arrow)
      return of_data(all.folder, data, is_on_hub);
    try {
      Choice choice = of_data(all.folder, usual, is_on_hub);
      choice.left_out.insert(choice.left_out.end(), later.begin(), later.end());
      return choice;
    } catch (const InputError&) {
      return of_data(all.folder, data, is_on_hub);
    }
  }

  Names to_download(const DatasetFiles& all) const {
    std::vector<Names> lists;
    if (dataset_.data_files.empty() && SavedDataset::is_layout_of(all.names)) {
      for (const Slice& slice : slices_) lists.push_back(SavedDataset(all).files_for(slice.split));
    } else {
      lists = of_folder(all, true).files;
    }
    Names needed;
    for (const Names& files : lists) needed.insert(needed.end(), files.begin(), files.end());
    return needed;
  }

  template <typename Expand>
  Names listed(Expand files_for) const {
    Names files;
    for (const std::string& pattern : dataset_.data_files) {
      const Names found = files_for(pattern);
      if (found.empty()) throw InputError("no file matches {}. Check `data_files`.", pattern);
      files.insert(files.end(), found.begin(), found.end());
    }
    return files;
  }

 private:
  Choice of_saved(const SavedDataset& saved) const {
    if (!saved.has_splits()) return of_listed(saved.shards_of(""), saved.own_split());
    refuse_subset();
    Choice choice;
    for (const Slice& slice : slices_) choice.files.push_back(saved.shards_of(slice.split));
    return choice;
  }

  Choice of_data(const fs::path& folder, const Names& data, bool is_on_hub) const {
    std::optional<Splits> splits = splits_by_card(folder, data, dataset_.name);
    const bool has_card = splits.has_value();
    if (!has_card) {
      refuse_subset();
      splits = splits_by_name(data);
      // A folder that was made for evaluation needn't say so, but a repository's data is for training.
      if (splits->empty()) splits = {{"train", data}, {is_on_hub ? "train" : usual_split_, data}};
    }
    Choice choice;
    // What a card doesn't list isn't data.
    std::set<std::string> unused;
    if (!has_card) unused.insert(data.begin(), data.end());
    for (const auto& [split, names] : *splits) {
      for (const std::string& name : names) unused.erase(name);
    }
    for (const Slice& slice : slices_) {
      const Names& files = choice.files.emplace_back(files_of(*splits, slice.split));
      unused.insert(splits->at(slice.split).begin(), splits->at(slice.split).end());
      for (const std::string& name : files) unused.erase(name);
    }
    choice.left_out.assign(unused.begin(), unused.end());
    return choice;
  }

  void refuse_subset() const {
    if (dataset_.name.empty() || dataset_.name == "default") return;
    throw InputError("it has no subsets, which only `configs` in a README.md defines. Remove `name: {}`.",
                     dataset_.name);
  }

  void refuse_script(const Names& names) const {
    const fs::path folder = dataset_.path.has_filename() ? dataset_.path : dataset_.path.parent_path();
    if (const std::string script = text_of(folder.filename()) + ".py"; std::ranges::binary_search(names, script)) {
      throw InputError(
          "it is made by a loading script, {}, and Ballast runs none. Name its files in `data_files`; on the hub, try "
          "`revision: refs/convert/parquet`.",
          script);
    }
  }

  Names data_files_among(const Names& names) const {
    const Names visible = matching(names, {"**"});
    Names data;
    std::ranges::copy_if(visible, std::back_inserter(data), [&](const auto& name) {
      return type_by_name(name) && (rules_ == Rules::first_release || !SavedDataset::is_state_file(name, names));
    });
    if (data.empty() && dataset_.file_type) data = visible;
    if (!data.empty()) return data;
    throw InputError(
        "it has no JSON, CSV, Parquet, Arrow or text file{}. Add one, or set `ds_type` for files with other names.",
        visible.empty() ? "" : ", only " + some_of(visible));
  }

  Names files_of(const Splits& splits, const std::string& split) const {
    const auto found = splits.find(split);
    if (found == splits.end()) {
      throw InputError("it has no split `{}`. Set `split` to one of {}, or list the files in `data_files`.", split,
                       some_of(keys_of(splits)));
    }
    Names files = of_one_format(found->second, dataset_.file_type);
    if (!files.empty()) return files;
    throw InputError("its split `{}` has no JSON, CSV, Parquet, Arrow or text file. Check `configs` in its README.md.",
                     split);
  }

  const DatasetConfig& dataset_;
  Rules rules_;
  std::string usual_split_;
  std::vector<Slice> slices_;
};

template <typename Work>
auto naming(const DatasetConfig& dataset, Work work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError("the data set {}: {}", text_of(dataset.path), error.what());
  }
}

bool is_on_hub(const DatasetConfig& dataset) {
  std::error_code ignored;
  return dataset.path.is_relative() && !format_in_path(dataset) && !fs::exists(dataset.path, ignored) &&
         text_of(dataset.path).find_first_of("*?[") == std::string::npos;
}

// Sets `folder` if the names that it gives are relative to one.
Chooser::Choice choose_on_disk(const DatasetConfig& dataset, const Chooser& chooser, const Skip& skip,
                               fs::path& folder) {
  if (!dataset.revision.empty()) throw InputError("`revision` is for a data set on the hub, not on disk. Remove it.");
  if (format_in_path(dataset)) {
    if (dataset.data_files.empty()) throw InputError("that is a format. List the files in `data_files`.");
    return chooser.of_listed(chooser.listed([&](const std::string& one) { return expand(one, skip); }));
  }
  if (std::error_code ignored; fs::is_directory(dataset.path, ignored)) {
    if (!dataset.data_files.empty()) {
      return chooser.of_listed(
          chooser.listed([&](const std::string& one) { return expand(dataset.path / one, skip); }));
    }
    folder = dataset.path;
    return chooser.of_folder({folder, files_below(folder, skip)}, false);
  }
  if (dataset.path.extension() == ".py") throw InputError("Ballast runs no loading script. Give the data's own files.");
  const Names files = expand(dataset.path, skip);
  if (files.empty()) throw InputError("it doesn't exist, and matches no file. Check the path.");
  if (!dataset.data_files.empty()) throw InputError("`data_files` needs a folder as `path`. Remove one of the two.");
  return chooser.of_listed(files);
}

std::string remarks_on(const Chooser::Choice& choice, const std::string& name) {
  std::string text;
  if (!choice.left_out.empty()) {
    text += fmt::format("\nLeft out of {}, for their names or formats: {}. `data_files` can list them.", name,
                        some_of(choice.left_out));
  }
  for (const Names& files : choice.files) {
    if (const Names splits = splits_named_by(files); files.size() > 1 && splits.size() > 1) {
      text += fmt::format("\nBy their names, the files of {} mix the splits {}: {}.", name, some_of(splits),
                          some_of(files));
    }
    // zstd keeps the file that it packs.
    const std::set<std::string> all(files.begin(), files.end());
    const auto twin = std::ranges::find_if(files, [&](const std::string& one) { return all.contains(one + ".zst"); });
    if (twin != files.end()) {
      text += fmt::format("\nBoth {0} and {0}.zst are read. If one is a copy, remove it, or set `data_files`.", *twin);
    }
  }
  return text;
}

Source search_for(const DatasetConfig& dataset, const std::string& usual_split, hub::Lookup lookup,
                  const Search& search) {
  const Chooser chooser = naming(dataset, [&] { return Chooser(dataset, usual_split, search.rules); });
  Chooser::Choice choice;
  fs::path folder;
  if (is_on_hub(dataset)) {
    const auto needed = [&](const DatasetFiles& all) {
      return naming(dataset, [&] { return chooser.to_download(all); });
    };
    const DatasetFiles fetched = hub::fetch_dataset(dataset.path, dataset.revision, lookup, needed);
    choice = naming(dataset, [&] { return chooser.of_folder(fetched, true); });
    folder = fetched.folder;
  } else {
    choice = naming(dataset, [&] { return choose_on_disk(dataset, chooser, search.skip, folder); });
  }

  Source source{.name = format_in_path(dataset) ? some_of(dataset.data_files) : text_of(dataset.path)};
  source.remarks = remarks_on(choice, source.name);
  if (const std::string part =
          dataset.name + (dataset.name.empty() || dataset.split.empty() ? "" : ", ") + dataset.split;
      !part.empty()) {
    source.name += fmt::format(" ({})", part);
  }
  for (size_t at = 0; at < choice.files.size(); ++at) {
    Source::Part& part = source.parts.emplace_back(Source::Part{.slice = chooser.slices()[at]});
    for (const std::string& name : choice.files[at]) part.files.push_back(data_file(folder / name, dataset));
  }
  return source;
}

// For a run that reads, as it did when it began, files that a fresh one passes over.
std::string remark_on_fresh_run(const Source& source, const DatasetConfig& dataset, const std::string& usual_split) {
  if (is_on_hub(dataset)) return "";
  const auto paths_of = [](const Source& one) {
    std::set<std::string> paths;
    for (const Source::Part& part : one.parts) {
      for (const DataFile& file : part.files) paths.insert(file.path);
    }
    return paths;
  };
  Names extra;
  try {
    std::ranges::set_difference(paths_of(source), paths_of(search_for(dataset, usual_split, hub::Lookup::cached, {})),
                                std::back_inserter(extra));
  } catch (const InputError& error) {
    return fmt::format("\nA fresh run would refuse {}", error.what());
  }
  return extra.empty() ? "" : fmt::format("\nA fresh run would not take these for data: {}.", some_of(extra));
}

}  // namespace

std::map<std::string, std::string> Source::add_to(Fingerprint& key) const {
  std::map<std::string, std::string> hashes;
  key.add(std::ssize(parts));
  for (const auto& [files, slice] : parts) {
    key.add(slice.is_percent).add(slice.from.value_or(0)).add(slice.to.value_or(RecordRange().end));
    key.add(std::ssize(files));
    for (const DataFile& file : files) {
      const std::string& hash = hashes[file.path] = Fingerprint().add_contents(file.path).hex();
      key.add(static_cast<int64_t>(file.type)).add(hash);
    }
  }
  if (sampling) key.add(sampling->shards).add(sampling->index).add(std::bit_cast<int64_t>(sampling->weight));
  return hashes;
}

Source find_source(const DatasetConfig& dataset, const std::string& usual_split, hub::Lookup lookup) {
  return search_for(dataset, usual_split, lookup, {});
}

std::vector<Source> find_sources(const DataConfig& data, hub::Lookup lookup, const fs::path& output_dir) {
  const bool is_old = data.rules == Rules::first_release;
  // Such a run took other runs' files for data. Its own weren't there yet.
  const Search search{data.rules,
                      is_old && !output_dir.empty() ? own_files_in({output_dir, data.prepared_path}) : own_files()};
  std::vector<Source> sources;
  const auto add = [&](const DatasetConfig& dataset, const std::string& usual_split) {
    Source& source = sources.emplace_back(search_for(dataset, usual_split, lookup, search));
    if (dataset.shards || dataset.weight)
      source.sampling = {dataset.shards.value_or(1), dataset.shard_index.value_or(0), dataset.weight.value_or(1)};
    if (is_old) source.remarks += remark_on_fresh_run(source, dataset, usual_split);
  };
  for (const DatasetConfig& dataset : data.datasets) add(dataset, "train");
  for (const DatasetConfig& dataset : data.test_datasets) add(dataset, "test");
  return sources;
}

}  // namespace ballast
