// Turns a record of preference data into text, as the data set's type says.
#pragma once

#include <memory>

#include "io/config/config.h"
#include "io/data/fields.h"
#include "io/tokenizer/tokenizer.h"

namespace ballast {

struct JudgedTexts {
  struct Answer {
    std::string whole;  // with the prompt
    bool is_good;
  };

  std::string prompt;
  std::vector<Answer> answers;  // the chosen and the rejected one; or, for KTO, perhaps only one
  bool is_complete = false;     // a template has written all the special tokens, so none is to be added
};

// It is thread-safe and cheap to copy.
class PreferenceFormat {
 public:
  PreferenceFormat(const DatasetConfig& dataset, const DataConfig& data, const fs::path& model_folder,
                   const Tokenizer& tokenizer);

  JudgedTexts read(Fields& record, Account& account) const;

  // What stands before the answer to one question, for a type that uses no chat template.
  std::string prompt_for(const std::string& question) const;

 private:
  class Reader;
  std::shared_ptr<const Reader> reader_;
};

}  // namespace ballast
