#include "io/data/records.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "io/error.h"

namespace ballast {
namespace {

using namespace std::string_view_literals;

constexpr int64_t block_bytes = int64_t{1} << 20;
constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";

struct OtherFormat {
  std::string_view name;
  std::string_view extension;
  std::string_view signature;
};

constexpr std::array other_formats = {
    OtherFormat{"Parquet", ".parquet", "PAR1"},
    OtherFormat{"Arrow", ".arrow", "ARROW1"},
    OtherFormat{"gzip", ".gz", "\x1F\x8B"},
    OtherFormat{"Zstandard", ".zst", "\x28\xB5\x2F\xFD"},
    OtherFormat{"zip", ".zip", "PK\x03\x04"},
    OtherFormat{"CSV", ".csv", ""},
    OtherFormat{"TSV", ".tsv", ""},
};

File open_data(const fs::path& path) {
  std::error_code ignored;
  const fs::file_status status = fs::status(path, ignored);
  if (fs::is_directory(status)) {
    throw InputError("{} is a folder, and folders aren't supported as data sets. List each file under `datasets`.",
                     text_of(path));
  }
  if (status.type() == fs::file_type::not_found) {
    throw InputError(
        "the data set {} doesn't exist. Give the path of a JSON Lines or JSON file: patterns and names on the hub "
        "aren't supported.",
        text_of(path));
  }
  if (fs::is_other(status)) {
    throw InputError("{} is a pipe or a device, which can't be read twice. Save the data in a file.", text_of(path));
  }
  return File::open(path);
}

void refuse_other_formats(const fs::path& path, std::string_view start) {
  std::string extension = path.extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  for (const OtherFormat& format : other_formats) {
    if (extension == format.extension || (!format.signature.empty() && start.starts_with(format.signature))) {
      throw InputError("{} is a {} file, which isn't supported. Convert it to plain JSON Lines.", text_of(path),
                       format.name);
    }
  }
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF") || start.starts_with("{\0"sv) ||
      start.starts_with("[\0"sv)) {
    throw InputError("{} is saved as UTF-16. Save it as UTF-8.", text_of(path));
  }
  if (start.starts_with("version https://git-lfs")) {
    throw InputError("{} is a Git LFS pointer, not the data. Run `git lfs pull`.", text_of(path));
  }
}

// Follows JSON text just far enough to see where an element of an array ends.
class ElementScanner {
 public:
  // A line break inside a string also ends it, so that a lost quote is reported at its own record.
  bool ends_at(char c) {
    if (in_string_) {
      in_string_ = escaped_ || c != '"';
      escaped_ = !escaped_ && c == '\\';
      return c == '\n';
    }
    if (depth_ == 0 && (c == ',' || c == ']')) return true;
    in_string_ = c == '"';
    if (c == '{' || c == '[') ++depth_;
    if (c == '}' || c == ']') --depth_;
    return depth_ < 0;
  }

 private:
  int64_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

}  // namespace

RecordReader::RecordReader(const fs::path& path) : file_(open_data(path)), file_size_(file_.size()) {
  has_more();
  refuse_other_formats(path, buffer_);
  if (buffer_.starts_with(byte_order_mark)) at_ = byte_order_mark.size();
  is_array_ = skip_whitespace() && buffer_[at_] == '[';
}

bool RecordReader::next(RawRecord& record) {
  record.text.clear();
  return is_array_ ? next_element(record) : next_line(record);
}

std::string RecordReader::place_of(const RawRecord& record) const {
  const std::string line = fmt::format("{}, line {}", text_of(file_.path()), record.line);
  return record.number == 0 ? line : fmt::format("{} (record {})", line, record.number);
}

bool RecordReader::has_more() {
  if (at_ < buffer_.size()) return true;
  buffer_.resize(std::min(block_bytes, file_size_ - file_offset_));
  file_.read_at(file_offset_, std::as_writable_bytes(std::span(buffer_)));
  file_offset_ += std::ssize(buffer_);
  at_ = 0;
  return !buffer_.empty();
}

bool RecordReader::skip_whitespace() {
  for (; has_more(); ++at_) {
    const char c = buffer_[at_];
    if (c != ' ' && c != '\t' && c != '\r' && c != '\n') return true;
    if (c == '\n') ++line_;
  }
  return false;
}

void RecordReader::take_until(size_t end, RawRecord& record) {
  record.text.append(buffer_, at_, end - at_);
  at_ = end;
  if (std::ssize(record.text) > max_record_bytes) {
    throw InputError("{}: the record is larger than the limit of {} MiB. Check that it ends, or split it up.",
                     place_of(record), max_record_bytes >> 20);
  }
}

bool RecordReader::next_line(RawRecord& record) {
  if (!skip_whitespace()) return false;
  record.line = line_;
  while (has_more() && buffer_[at_] != '\n') take_until(std::min(buffer_.find('\n', at_), buffer_.size()), record);
  return true;
}

// Starts on the opening bracket, or on what follows an element.
bool RecordReader::next_element(RawRecord& record) {
  if (array_closed_) return false;
  if (element_count_ == 0 || (has_more() && buffer_[at_] == ',')) ++at_;
  if (!skip_whitespace()) {
    throw InputError("{}, line {}: the file ends before its array is closed. Copy it again, or add the `]`.",
                     text_of(file_.path()), line_);
  }
  if (buffer_[at_] == ']') {
    ++at_;
    array_closed_ = true;
    if (!skip_whitespace()) return false;
    throw InputError("{}, line {}: text follows the end of the array. Keep one array, or one object on each line.",
                     text_of(file_.path()), line_);
  }
  record.line = line_;
  record.number = ++element_count_;
  take_element(record);
  return true;
}

void RecordReader::take_element(RawRecord& record) {
  ElementScanner scanner;
  while (has_more()) {
    size_t end = at_;
    while (end < buffer_.size() && !scanner.ends_at(buffer_[end])) ++end;
    take_until(end, record);
    if (end < buffer_.size()) break;
  }
  line_ += std::ranges::count(record.text, '\n');
  if (has_more() && buffer_[at_] != ',' && buffer_[at_] != ']') {
    throw InputError("{}: not valid JSON: a quote or a bracket has no partner on line {}. Mend or remove the record.",
                     place_of(record), line_);
  }
}

}  // namespace ballast
