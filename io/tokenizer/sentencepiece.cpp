// The file is one protocol buffer, whose field numbers are those of sentencepiece_model.proto.

#include "io/tokenizer/sentencepiece.h"

#include <unordered_set>

#include "io/error.h"

namespace ballast::tokenizer {
namespace {

constexpr size_t max_file_bytes = size_t{32} << 20;  // 256,000 pieces take 4 MiB
constexpr size_t max_merge_bytes = size_t{64} << 20;
constexpr size_t max_piece_bytes = 512;  // a trained piece has at most 16 characters by default

enum class WireType { integer = 0, fixed64 = 1, bytes = 2, fixed32 = 5 };

struct Field {
  uint64_t number = 0;
  uint64_t integer = 0;
  std::string_view bytes;  // a string, or a message
};

class Message {
 public:
  Message(std::string_view bytes, const fs::path& file) : rest_(bytes), file_(&file) {}

  std::optional<Field> next() {
    if (rest_.empty()) return std::nullopt;
    const uint64_t tag = integer();
    const auto has_type = [tag](WireType type) { return (tag & 7) == static_cast<uint64_t>(type); };
    if (has_type(WireType::integer)) return Field{.number = tag >> 3, .integer = integer()};
    if (has_type(WireType::bytes)) return Field{.number = tag >> 3, .bytes = take(integer())};
    if (!has_type(WireType::fixed32) && !has_type(WireType::fixed64)) damaged();
    take(has_type(WireType::fixed32) ? 4 : 8);
    return Field{};  // only scores and shares have a fixed size, and none is used
  }

  Message inner(const Field& field) const { return {field.bytes, *file_}; }

  std::string piece(const Field& field) const {
    if (field.bytes.size() > max_piece_bytes || !is_utf8(field.bytes)) damaged();
    return std::string(field.bytes);
  }

  [[noreturn]] void damaged() const {
    throw InputError("{} is damaged, or isn't a SentencePiece model. Fetch it again, or the model's tokenizer.json.",
                     text_of(*file_));
  }

 private:
  std::string_view take(uint64_t size) {
    if (size > rest_.size()) damaged();
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  uint64_t integer() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<uint8_t>(take(1).front());
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return value;
    }
    damaged();
  }

  std::string_view rest_;
  const fs::path* file_;
};

void read_piece(Message message, SentencePieceModel& into) {
  enum Number { text_field = 1, type_field = 3 };
  enum Type { control = 3, user_defined = 4 };
  std::string text;
  uint64_t type = 0;
  while (const auto field = message.next()) {
    if (field->number == text_field) text = message.piece(*field);
    if (field->number == type_field) type = field->integer;
  }
  if (text.empty()) message.damaged();
  if (type == control || type == user_defined) into.symbols.push_back({.content = text, .special = type == control});
  into.model.vocabulary.emplace_back(std::move(text), static_cast<int32_t>(into.model.vocabulary.size()));
}

// Returns whether the model is BPE.
bool read_trainer_spec(Message message, SentencePieceModel& into) {
  enum Number { model_type = 3, byte_fallback = 35, first_id = 40, first_piece = 45 };
  constexpr uint64_t bpe = 2;
  struct Named {
    const char* name;
    std::string piece;
    bool exists = true;
  };
  std::vector<Named> tokens{{"unk_token", "<unk>"}, {"bos_token", "<s>"}, {"eos_token", "</s>"}};  // in fields' order
  bool is_bpe = false;
  while (const auto field = message.next()) {
    if (field->number == model_type) is_bpe = field->integer == bpe;
    if (field->number == byte_fallback) into.model.options.byte_fallback = field->integer != 0;
    for (size_t at = 0; at < tokens.size(); ++at) {
      if (field->number == first_id + at) tokens[at].exists = static_cast<int32_t>(field->integer) >= 0;
      if (field->number == first_piece + at) tokens[at].piece = message.piece(*field);
    }
  }
  for (const Named& token : tokens) {
    if (token.exists) into.named_tokens[token.name] = token.piece;
  }
  return is_bpe;
}

bool has_character_map(Message normalizer_spec) {
  constexpr uint64_t precompiled_charsmap = 2;
  while (const auto field = normalizer_spec.next()) {
    if (field->number == precompiled_charsmap) return !field->bytes.empty();
  }
  return false;
}

// Every way to make a piece of two others. transformers ranks them by the piece's id, and not by its score.
void derive_merges(BpeDescription& model, const Message& source) {
  size_t bytes = 0;
  std::unordered_set<std::string_view> pieces;
  for (const auto& entry : model.vocabulary) pieces.insert(entry.first);
  for (const auto& entry : model.vocabulary) {
    const std::string_view piece = entry.first;
    for (size_t cut = 1; cut < piece.size(); ++cut) {
      if (pieces.contains(piece.substr(0, cut)) && pieces.contains(piece.substr(cut))) {
        bytes += piece.size();
        if (bytes > max_merge_bytes) source.damaged();
        model.merges.emplace_back(piece.substr(0, cut), piece.substr(cut));
      }
    }
  }
}

}  // namespace

SentencePieceModel read_sentencepiece(const fs::path& file) {
  const MappedFile mapped(file);
  const std::string_view bytes(reinterpret_cast<const char*>(mapped.bytes().data()), mapped.bytes().size());
  if (bytes.size() > max_file_bytes) {
    throw InputError("{} has over {} MiB. Check that it is the right file.", text_of(file), max_file_bytes >> 20);
  }
  if (bytes.starts_with("version https://git-lfs")) {
    throw InputError("{} is only a Git LFS pointer. Run `git lfs pull` in its folder.", text_of(file));
  }
  enum Number { piece = 1, trainer_spec = 2, normalizer_spec = 3 };
  SentencePieceModel result;
  std::optional<bool> is_bpe;
  Message message(bytes, file);
  while (const auto field = message.next()) {
    if (field->number == piece) read_piece(message.inner(*field), result);
    if (field->number == trainer_spec) is_bpe = read_trainer_spec(message.inner(*field), result);
    if (field->number == normalizer_spec) result.has_character_map = has_character_map(message.inner(*field));
  }
  if (result.model.vocabulary.empty() || !is_bpe) message.damaged();
  if (!*is_bpe || !result.model.options.byte_fallback) {
    throw InputError(
        "{} isn't BPE with byte fallback, the one kind of SentencePiece that is supported. Use a model "
        "with such a tokenizer, or pre-tokenised data.",
        text_of(file));
  }
  derive_merges(result.model, message);
  return result;
}

}  // namespace ballast::tokenizer
