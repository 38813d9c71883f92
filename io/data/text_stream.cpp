#include "io/data/text_stream.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <utility>

#include "io/error.h"

namespace ballast {
namespace {

using namespace std::string_view_literals;

constexpr size_t block_bytes = size_t{256} << 10;
constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
constexpr std::string_view gzip_signature = "\x1F\x8B";

class PlainFile : public ByteSource {
 public:
  explicit PlainFile(const fs::path& path) : file_(File::open(path)), size_(file_.size()) {}

  size_t read(std::span<char> into) override {
    into = into.first(std::min(std::ssize(into), size_ - offset_));
    file_.read_at(offset_, std::as_writable_bytes(into));
    offset_ += std::ssize(into);
    return into.size();
  }

  int64_t bytes_read() const override { return offset_; }

 private:
  File file_;
  int64_t size_;
  int64_t offset_ = 0;
};

// zlib's own gzread would take a damaged later member for the end of the file.
class GzipFile : public ByteSource {
 public:
  explicit GzipFile(const fs::path& path) : path_(path), file_(path), packed_(block_bytes, '\0') {
    constexpr int gzip_header = 16;
    if (inflateInit2(&stream_, MAX_WBITS + gzip_header) != Z_OK) throw std::bad_alloc();
  }
  GzipFile(const GzipFile&) = delete;
  GzipFile& operator=(const GzipFile&) = delete;
  ~GzipFile() override { inflateEnd(&stream_); }

  size_t read(std::span<char> into) override {
    stream_.next_out = reinterpret_cast<Bytef*>(into.data());
    stream_.avail_out = static_cast<uInt>(into.size());
    while (stream_.avail_out > 0) {
      if (stream_.avail_in == 0) {
        stream_.next_in = reinterpret_cast<Bytef*>(packed_.data());
        stream_.avail_in = static_cast<uInt>(file_.read(packed_));
      }
      if (is_between_members_ && stream_.avail_in == 0) break;
      unpack();
    }
    return into.size() - stream_.avail_out;
  }

  int64_t bytes_read() const override { return file_.bytes_read() - stream_.avail_in; }

 private:
  void unpack() {
    if (is_between_members_ && *stream_.next_in == 0) {  // padding, which gzip allows too
      ++stream_.next_in;
      --stream_.avail_in;
      return;
    }
    const int result = inflate(&stream_, Z_NO_FLUSH);
    is_between_members_ = result == Z_STREAM_END;
    if (is_between_members_) {
      inflateReset(&stream_);
    } else if (result == Z_BUF_ERROR) {
      throw InputError("{}: the gzip file is cut short. Copy or download it again.", text_of(path_));
    } else if (result != Z_OK) {
      throw InputError("{}: the gzip file is damaged near byte {} ({}). Copy or download it again.", text_of(path_),
                       bytes_read(), stream_.msg != nullptr ? stream_.msg : zError(result));
    }
  }

  fs::path path_;
  PlainFile file_;
  std::string packed_;
  z_stream stream_{};
  bool is_between_members_ = false;
};

std::unique_ptr<ByteSource> open_bytes(const fs::path& path) {
  std::string start(gzip_signature.size(), '\0');
  PlainFile(path).read(start);
  if (start == gzip_signature) return std::make_unique<GzipFile>(path);
  return std::make_unique<PlainFile>(path);
}

struct OtherFormat {
  std::string_view name;
  std::string_view extension;
  std::string_view signature;
};

constexpr std::array other_formats = {
    OtherFormat{"an Excel", ".xlsx", "\xD0\xCF\x11\xE0"},   OtherFormat{"an Arrow", ".arrow", "ARROW1\0"sv},
    OtherFormat{"a Zstandard", ".zst", "\x28\xB5\x2F\xFD"}, OtherFormat{"an xz", ".xz", "\xFD\x37zXZ"},
    OtherFormat{"a bzip2", ".bz2", "BZh91AY&SY"},           OtherFormat{"a zip", ".zip", "PK\x03\x04"},
};

}  // namespace

void refuse_other_formats(const fs::path& path, std::string_view start) {
  for (const OtherFormat& format : other_formats) {
    if (path.extension() == format.extension || start.starts_with(format.signature)) {
      throw InputError("{} is {} file, which isn't supported. Convert it to JSON Lines, CSV or Parquet.", text_of(path),
                       format.name);
    }
  }
  constexpr size_t tar_signature_at = 257;
  if (start.size() > tar_signature_at && start[tar_signature_at - 1] == '\0' &&
      start.substr(tar_signature_at).starts_with("ustar")) {
    throw InputError("{} is a tar archive. Unpack it, and give the folder.", text_of(path));
  }
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF") ||
      start.substr(0, 2).find('\0') != std::string_view::npos) {
    throw InputError("{} is saved as UTF-16, or isn't text. Save it as UTF-8.", text_of(path));
  }
  if (start.starts_with("version https://git-lfs")) {
    throw InputError("{} is a Git LFS pointer, not the data. Run `git lfs pull`.", text_of(path));
  }
}

TextStream::TextStream(const fs::path& path, LineEnds line_ends)
    : path_(path), source_(open_bytes(path)), line_ends_(line_ends) {
  const std::string_view start = ahead();
  refuse_other_formats(path, start);
  if (start.starts_with(gzip_signature) || start.starts_with("PAR1\x15")) {
    throw InputError("{} holds a file that is compressed already. Unpack it with gunzip.", text_of(path));
  }
  if (start.starts_with(byte_order_mark)) at_ = byte_order_mark.size();
}

void TextStream::fill() {
  block_.resize(block_bytes);
  block_.resize(source_->read(block_));
  at_ = 0;
  is_finished_ = block_.empty();
  if (line_ends_ == LineEnds::as_they_are) return;
  size_t size = 0;
  for (const char c : std::string_view(block_)) {
    const bool ends_pair = std::exchange(follows_return_, c == '\r') && c == '\n';
    if (!ends_pair) block_[size++] = c == '\r' ? '\n' : c;
  }
  block_.resize(size);
}

std::string_view TextStream::ahead() {
  while (at_ == block_.size() && !is_finished_) fill();
  return std::string_view(block_).substr(at_);
}

void TextStream::advance(size_t count) {
  line_ += std::ranges::count(std::string_view(block_).substr(at_, count), '\n');
  at_ += count;
}

void TextStream::skip(size_t count) {
  advance(count);
  blank_bytes_ += static_cast<int64_t>(count);
  if (blank_bytes_ > max_record_bytes) {
    throw InputError("{}, line {}: the blank space before it is larger than the limit of {} MiB. Remove it.",
                     text_of(path_), line_, max_record_bytes >> 20);
  }
}

bool TextStream::skip_any_of(std::string_view blanks) {
  for (std::string_view text = ahead(); !text.empty(); text = ahead()) {
    const size_t count = std::min(text.find_first_not_of(blanks), text.size());
    skip(count);
    if (count < text.size()) return true;
  }
  return false;
}

void TextStream::discard(RawRecord& record) {
  blank_bytes_ = blank_bytes_before_record_ + std::ssize(record.text);
  record.text.clear();
}

void TextStream::take(size_t count, RawRecord& record) {
  if (record.text.empty()) {
    record.line = line_;
    blank_bytes_before_record_ = std::exchange(blank_bytes_, 0);
  }
  record.text.append(block_, at_, count);
  advance(count);
  if (std::ssize(record.text) > max_record_bytes) {
    throw InputError("{}: the record is larger than the limit of {} MiB. Check that it ends, or split it up.",
                     place_of(path_, record), max_record_bytes >> 20);
  }
}

void TextStream::take_line(RawRecord& record) {
  for (std::string_view text = ahead(); !text.empty() && text.front() != '\n'; text = ahead()) {
    take(std::min(text.find('\n'), text.size()), record);
  }
}

}  // namespace ballast
