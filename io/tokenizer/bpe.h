#pragma once

#include <array>
#include <bitset>
#include <boost/unordered/unordered_flat_map.hpp>

#include "io/tokenizer/description.h"
#include "io/tokenizer/tokenizer.h"

namespace ballast::tokenizer {

// Byte-pair encoding: the vocabulary, and the merges that turn a word into its tokens.
class Bpe {
 public:
  // Working memory that one thread reuses from word to word.
  struct Scratch {
    struct Symbol {
      Token token;  // its id is -1 once it has been merged into the symbol before it
      uint32_t previous;
      uint32_t next;
    };
    std::vector<Symbol> symbols;
    std::vector<uint64_t> queue;
    // If set, it is called whenever the encoder has appended tokens, and may empty that list. A long run of symbols is
    // then merged in parts, and not all at once.
    std::function<void()> on_tokens;
    std::optional<int32_t> next_id;  // the token that followed the last such part, when it was merged
  };

  // Throws InputError, naming `file`, if the parts of the description disagree.
  Bpe(BpeDescription description, const fs::path& file);
  Bpe(const Bpe&) = delete;
  Bpe& operator=(const Bpe&) = delete;

  // Appends to `tokens`, in O(n log n) time.
  void encode(Piece word, Scratch& scratch, std::vector<Token>& tokens) const;

  std::optional<int32_t> id_of(std::string_view token) const;
  std::optional<std::string_view> token_of(int32_t id) const;
  int32_t count() const { return static_cast<int32_t>(ids_.size()); }
  int32_t size() const { return static_cast<int32_t>(tokens_.size()); }  // the highest id + 1

 private:
  struct Merge {
    uint32_t rank;
    int32_t id;
  };
  struct TextHash : boost::hash<std::string_view> {
    using is_transparent = void;
  };
  struct Edges {
    uint8_t first;
    uint8_t last;
  };

  void index_vocabulary(std::vector<std::pair<std::string, int32_t>>& vocabulary, const fs::path& file);
  void index_merges(const std::vector<std::pair<std::string, std::string>>& merges, const fs::path& file);
  void index_bytes(const fs::path& file);
  void index_whole_words();

  void encode_by_merging(Piece word, Scratch& scratch, std::vector<Token>& tokens) const;
  const Merge* merge_of(int32_t left, int32_t right) const;
  size_t seam_of(int32_t left, int32_t right) const { return edges_[left].last * 256 + edges_[right].first; }
  void add_symbol(Token token, Scratch& scratch, std::vector<Token>& tokens) const;
  void merge_in_place(Scratch& scratch) const;
  void merge_front(Scratch& scratch, std::vector<Token>& tokens) const;
  void merge_symbols(Scratch& scratch, std::vector<Token>& tokens) const;

  BpeOptions options_;
  std::vector<std::optional<std::string>> tokens_;
  boost::unordered_flat_map<std::string_view, int32_t> ids_;  // views tokens_
  boost::unordered_flat_map<uint64_t, Merge> merges_;
  // By their bytes, words that come out as one token, as most do.
  boost::unordered_flat_map<std::string, int32_t, TextHash, std::equal_to<>> whole_words_;
  std::array<std::optional<int32_t>, 256> single_byte_ids_;
  std::array<int32_t, 256> fallback_ids_{};
  std::optional<int32_t> unknown_id_;
  size_t longest_token_ = 0;  // in bytes

  // The pairs of bytes that some merge brings together. No token can span any other pair, so a long word is merged
  // in the short runs between them.
  std::vector<Edges> edges_;
  std::bitset<size_t{256} * 256> seams_;
};

}  // namespace ballast::tokenizer
