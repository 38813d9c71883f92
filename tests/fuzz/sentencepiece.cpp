#include "io/tokenizer/sentencepiece.h"

#include "io/tokenizer/bpe.h"
#include "tests/fuzz/fuzz.h"

// The input is a tokenizer.model.
void ballast::fuzz::try_input(std::string_view input) {
  const fs::path file = file_with(input);
  const tokenizer::Bpe bpe(tokenizer::read_sentencepiece(file).model, file);
  require(bpe.count() <= bpe.size());
}
