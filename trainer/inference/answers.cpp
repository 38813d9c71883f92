#include "trainer/inference/answers.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "io/error.h"
#include "io/log.h"

namespace ballast {
namespace {

// As Json::dump, but it also writes the integers beyond 64 bits that a record may hold.
std::string dumped(const Json& value) {
  if (!value.is_structured()) return written(value);
  std::string text;
  for (const auto& [key, item] : value.items())
    text += (text.empty() ? "" : ",") + (value.is_object() ? Json(key).dump() + ":" : "") + dumped(item);
  return value.is_object() ? "{" + text + "}" : "[" + text + "]";
}

// A field that is in the way keeps its value under another name.
void add_field(Json& record, const std::string& key, Json value) {
  if (record.contains(key)) {
    Json given = std::move(record[key]);
    add_field(record, "given_" + key, std::move(given));
  }
  record[key] = std::move(value);
}

}  // namespace

Answers::Answers(const std::vector<Prompt>& prompts, std::vector<uint64_t> keys, Tokenizer tokenizer,
                 std::vector<int32_t> stop_ids, AnswerFormat format, const fs::path& file)
    : prompts_(prompts),
      keys_(std::move(keys)),
      tokenizer_(std::move(tokenizer)),
      stop_ids_(std::move(stop_ids)),
      format_(format),
      ids_(prompts.size()) {
  if (std::ranges::any_of(prompts, [](const Prompt& it) { return it.record.contains("answer"); }))
    log::info("Where a record already has an `answer`, that is kept as `given_answer`.");
  if (file.empty()) return;
  if (!file.has_filename() || (fs::exists(file) && !fs::is_regular_file(file)))
    throw InputError("-o {} isn't a plain file. Name another, or leave -o out to print the answers.", text_of(file));
  file_ = fs::weakly_canonical(fs::absolute(file));
  make_folders(file_.parent_path());
  partial_ = File::append(text_of(file_) + ".partial");
  read_partial();
}

void Answers::read_partial() {
  std::map<uint64_t, std::vector<int32_t>> known;
  std::ifstream lines(partial_->path());
  for (std::string text; std::getline(lines, text);) {
    const Json line = Json::parse(text, nullptr, false);  // a kill may have cut the last one short
    if (line.contains("key") && line.contains("ids")) known[line["key"]] = line["ids"].get<std::vector<int32_t>>();
  }
  // Ballast writes a line break before each answer, so its own file starts with one.
  if (partial_->size() > 0 && MappedFile(partial_->path()).bytes().front() != std::byte{'\n'})
    throw InputError("{} is in the way, and isn't Ballast's. Move it, or give -o another name.",
                     text_of(partial_->path()));
  int64_t found = 0;
  for (size_t number = 0; number < keys_.size(); ++number) {
    if (!known.contains(keys_[number])) continue;
    ids_[number] = known.at(keys_[number]);
    ++found;
  }
  if (found > 0) log::info("{} of the {} answers are already in {}", found, keys_.size(), text_of(partial_->path()));
}

bool Answers::has_ended(const std::vector<int32_t>& ids) const { return std::ranges::count(stop_ids_, ids.back()) > 0; }

std::string Answers::line_of(size_t number) const {
  const std::vector<int32_t>& ids = ids_[number];
  const std::string text = tokenizer_.decode(std::span(ids).first(ids.size() - (has_ended(ids) ? 1 : 0)));
  if (!format_.has_record)
    return (format_.has_ids ? Json{{"prompt_ids", prompts_[number].ids}, {"ids", ids}, {"text", text}}.dump()
                            : log::printable(text)) +
           "\n";
  Json record = prompts_[number].record;
  add_field(record, "answer", text);
  if (format_.has_ids) {
    add_field(record, "prompt_ids", prompts_[number].ids);
    add_field(record, "ids", ids);
  }
  return dumped(record) + "\n";
}

void Answers::add(int64_t number, std::vector<int32_t> ids) {
  if (partial_) partial_->write("\n" + Json{{"key", keys_[number]}, {"ids", ids}}.dump());
  ids_[number] = std::move(ids);
  if (partial_) return;
  for (; printed_ < ids_.size() && !ids_[printed_].empty(); ++printed_) fmt::print("{}", line_of(printed_));
  if (std::fflush(stdout) != 0) throw Failure("Can't write the output: {}.", std::strerror(errno));
}

void Answers::finish() {
  if (!partial_) return;
  std::string all;
  for (size_t number = 0; number < ids_.size(); ++number) all += line_of(number);
  write_atomically(file_, all);
  fs::remove(partial_->path());
}

int64_t Answers::cut_count() const {
  return std::ranges::count_if(ids_, [&](const std::vector<int32_t>& ids) { return !has_ended(ids); });
}

}  // namespace ballast
