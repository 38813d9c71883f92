#pragma once

#include <functional>
#include <string>
#include <vector>

#include "io/tokenizer/pattern.h"
#include "io/tokenizer/text.h"

// The steps before and after the BPE model, under the names that tokenizer.json gives them.
namespace ballast::tokenizer {

using Normalizer = std::function<TracedText(Piece)>;

// Passes on the words of a piece, in order. Neither a piece nor a word is ever empty.
using WordSink = std::function<void(Piece)>;
using PreTokenizer = std::function<void(Piece, const WordSink&)>;

// Rewrites a list of tokens. What the last decoder leaves is joined.
using Decoder = std::function<void(std::vector<std::string>&)>;

enum class PrependScheme { always, first, never };
enum class SplitBehavior { removed, isolated, merged_with_previous, merged_with_next, contiguous };

namespace normalizers {
Normalizer unicode(bool compose, bool compatibility);  // NFC, NFD, NFKC or NFKD
Normalizer prepend(std::string prefix);
Normalizer replace(Pattern pattern, std::string content);
}  // namespace normalizers

namespace pre_tokenizers {
PreTokenizer split(Pattern pattern, SplitBehavior behavior, bool invert);
PreTokenizer metaspace(const std::string& replacement, PrependScheme scheme, bool split_words);
PreTokenizer byte_level(bool add_prefix_space, bool use_regex);  // only splits: the model respells the bytes
}  // namespace pre_tokenizers

namespace decoders {
Decoder byte_level();
Decoder byte_fallback();
Decoder fuse(std::string separator = "");
Decoder replace(Pattern pattern, std::string content);
Decoder strip(std::string content, int64_t start, int64_t stop);
Decoder metaspace(const std::string& replacement, PrependScheme scheme);
}  // namespace decoders

}  // namespace ballast::tokenizer
