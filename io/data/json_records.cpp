// JSON Lines, one array of objects, or indented objects one after another.
#include <nlohmann/json.hpp>

#include "io/data/text_stream.h"
#include "io/error.h"

namespace ballast {
namespace {

constexpr std::string_view whitespace = " \t\r\n";

// Follows JSON text just far enough to see where a record ends: at one of `ends`, outside all brackets.
class Scanner {
 public:
  explicit Scanner(std::string_view ends) : ends_(ends) {}

  // A line break inside a string also ends it, so that a lost quote is reported at its own record.
  bool operator()(char c) {
    if (in_string_) {
      in_string_ = escaped_ || c != '"';
      escaped_ = !escaped_ && c == '\\';
      return c == '\n';
    }
    if (depth_ == 0 && ends_.find(c) != std::string_view::npos) return true;
    in_string_ = c == '"';
    if (c == '{' || c == '[') ++depth_;
    if (c == '}' || c == ']') --depth_;
    return depth_ < 0;
  }

 private:
  std::string_view ends_;
  int64_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

bool spans_lines(std::string_view start) {
  Scanner ends_at("\n");
  for (const char c : start) {
    if (ends_at(c)) return false;
    if (c == '\n') return true;
  }
  return false;
}

class JsonReader : public RecordReader {
 public:
  explicit JsonReader(const fs::path& path) : text_(path, TextStream::LineEnds::as_they_are) {
    is_array_ = text_.skip_any_of(whitespace) && text_.is_at('[');
    is_indented_ = text_.is_at('{') && spans_lines(text_.ahead());
  }

  bool next(RawRecord& record) override {
    if (is_array_) return next_element(record);
    if (!text_.skip_any_of(whitespace)) return false;
    if (is_indented_ && text_.is_at('{')) {
      text_.take_until(record, Scanner("\n"));
    } else {
      text_.take_line(record);
    }
    return true;
  }

  Json parse(const RawRecord& record) const override { return parse_record(record); }
  int64_t bytes_read() const override { return text_.bytes_read(); }

 private:
  // Starts on the opening bracket, or on what follows an element.
  bool next_element(RawRecord& record) {
    if (is_closed_) return false;
    if (element_count_ == 0 || text_.is_at(',')) text_.skip(1);
    if (!text_.skip_any_of(whitespace)) {
      throw InputError("{}, line {}: the file ends before its array is closed. Copy it again, or add the `]`.",
                       text_of(text_.path()), text_.line());
    }
    if (text_.is_at(']')) {
      text_.skip(1);
      is_closed_ = true;
      if (!text_.skip_any_of(whitespace)) return false;
      throw InputError("{}, line {}: text follows the end of the array. Keep one array, or one object on each line.",
                       text_of(text_.path()), text_.line());
    }
    record.number = ++element_count_;
    text_.take_until(record, Scanner(",]"));
    if (!text_.ahead().empty() && !text_.is_at(',') && !text_.is_at(']')) {
      throw InputError("{}: not valid JSON: a quote or a bracket has no partner on line {}. Mend or remove the record.",
                       place_of(text_.path(), record), text_.line());
    }
    return true;
  }

  TextStream text_;
  bool is_array_ = false;
  bool is_indented_ = false;
  bool is_closed_ = false;
  int64_t element_count_ = 0;
};

}  // namespace

std::unique_ptr<RecordReader> open_json(const DataFile& file) { return std::make_unique<JsonReader>(file.path); }

}  // namespace ballast
