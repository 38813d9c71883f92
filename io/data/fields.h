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

  // The field `name` that `setting` gives, or the `usual` one if that is empty. Some record must have an unusual one.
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

// Tables store nested values as JSON in a string.
void unpack(Json& value, std::string_view name);

// Only the first release rounded long integers, at any depth, and this does so for the runs that it began.
void keep_digits(Json& value, Account& account);

// Takes the text out of a field. Null is empty, because that is how a table's empty cell arrives.
std::string text_in(Json& field, std::string_view key, Account& account);

// For messages: "`prompt`, `answer`".
std::string keys_of(const Json& object);

}  // namespace ballast
