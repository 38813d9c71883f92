#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/data/account.h"
#include "io/json.h"

namespace ballast {

// A record's fields. It remembers which of them a format has taken, so that none is passed over in silence.
class Fields {
 public:
  Fields(Json& record, Account& account) : record_(record), account_(account) {}

  // The field of that name, or else of that name in another letter case. Null if there is none.
  Json* take(std::string_view name);

  // Refuses a record that has no such field.
  Json& take_required(std::string_view name, std::string_view remedy);

  // Takes the field `name`, which the config's `setting` gives, or the field `usual` if `name` is empty. If `name`
  // isn't the usual one and no record has it, the data set is refused.
  Json* take_named(std::string_view setting, std::string_view name, std::string_view usual);

  const Json& record() const { return record_; }

  // Remarks on each field that holds something and wasn't taken.
  void report_others() const;

 private:
  Json& record_;
  Account& account_;
  std::vector<const Json*> taken_;
};

// Tells the account whether `object`, which is a "record" or a "turn", has the field that `setting` names.
void seek_field(const Json& object, std::string_view kind, std::string_view setting, std::string_view name,
                Account& account);

// Whether it is more than nulls, blanks and empty lists.
bool holds_something(const Json& value);

// If `value` is a string, parses it as JSON in place. Tables store nested values in that way.
void unpack(Json& value, std::string_view name);

// Leaves integers beyond 64 bits as they are, except in a run under the first release's rules. That release rounded
// them, at any depth, so this rounds them too.
void keep_digits(Json& value, Account& account);

// Takes the text out of a field. Null is empty, because that is how a table's empty cell arrives.
std::string text_in(Json& field, std::string_view key, Account& account);

// For messages: "`prompt`, `answer`".
std::string keys_of(const Json& object);

}  // namespace ballast
