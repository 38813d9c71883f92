#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/data/account.h"
#include "io/json.h"

// The marks with which a record says which of its turns, and which parts of them, are to be trained.
namespace ballast {

struct TurnPart {
  std::string field;  // of the message: content, reasoning_content or tool_calls
  size_t begin = 0;   // in bytes, if the field is a text
  size_t end = 0;
  std::optional<bool> mark;
};

struct Marks {
  std::optional<bool> turn;
  std::vector<TurnPart> parts;  // all of them, if any is marked

  bool empty() const { return !turn && parts.empty(); }

  // `usually` is what holds for a turn of this role that has no marks.
  bool trains(const TurnPart& part, bool usually) const {
    return turn != false && part.mark.value_or(turn.value_or(usually));
  }
  bool trains_any(bool usually) const;
};

// Whether other trainers' data uses this key for a mark.
bool is_mark(std::string_view key);

// Returns whether a turn or a part is marked for training or against it, or nothing if it has no mark. `own_key`,
// unless it is empty, is read as a mark beside the usual keys. A mark against training wins.
std::optional<bool> mark_of(const Json& object, std::string_view own_key, Account& account);

// The parts into which Axolotl's list of `begin_offset`, `end_offset` and `train` cuts a message's content.
std::vector<TurnPart> parts_by_offsets(const Json& offsets, std::string_view content);

}  // namespace ballast
