// Where the answers of `ballast generate` go: to standard output in the order of their prompts, or into a file.
#pragma once

#include <map>
#include <optional>

#include "io/data/prompt.h"

namespace ballast {

struct AnswerFormat {
  bool has_record = false;  // the answer is a field of its record, and doesn't stand alone
  bool has_ids = false;
};

// Until a file is complete, the answers so far are kept in FILE.partial, from which the same command goes on.
class Answers {
 public:
  // `keys` has a number for each prompt, which stands for all that decides its answer. An empty `file` is standard
  // output.
  Answers(const std::vector<Prompt>& prompts, std::vector<uint64_t> keys, Tokenizer tokenizer,
          std::vector<int32_t> stop_ids, AnswerFormat format, const fs::path& file);

  bool has(int64_t number) const { return !ids_[number].empty(); }
  void add(int64_t number, std::vector<int32_t> ids);  // with the token that ended the answer, if one did
  void finish();

  int64_t cut_count() const;  // of answers that no stop token ended

 private:
  void read_partial();
  bool has_ended(const std::vector<int32_t>& ids) const;
  std::string line_of(size_t number) const;

  const std::vector<Prompt>& prompts_;
  std::vector<uint64_t> keys_;
  Tokenizer tokenizer_;
  std::vector<int32_t> stop_ids_;
  AnswerFormat format_;
  fs::path file_;
  std::optional<File> partial_;
  std::vector<std::vector<int32_t>> ids_;
  size_t printed_ = 0;
};

}  // namespace ballast
