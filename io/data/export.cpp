#include "io/data/export.h"

#include <fmt/ranges.h>

#include "io/error.h"

namespace ballast {
namespace {

constexpr size_t flush_bytes = size_t{1} << 20;

void write_lines(const Split& split, const File& file) {
  std::string text;
  for (int64_t index = 0; index < split.sample_count(); ++index) {
    const Sample sample = split.sample(index);
    text += fmt::format("{{\"input_ids\":[{}],\"labels\":[{}]}}\n", fmt::join(sample.ids, ","),
                        fmt::join(sample.labels, ","));
    if (text.size() < flush_bytes) continue;
    file.write(text);
    text.clear();
  }
  file.write(text);
}

}  // namespace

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
  const fs::path temporary = temporary_sibling(destination);
  try {
    const File file = File::create(temporary);
    write_lines(split, file);
    file.sync();
    fs::rename(temporary, destination);
  } catch (...) {
    std::error_code ignored;
    fs::remove(temporary, ignored);
    throw;
  }
  sync_path(destination.parent_path());
}

}  // namespace ballast
