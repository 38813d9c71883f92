#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>

#include "io/config/config.h"
#include "io/data/account.h"
#include "io/data/chat_format.h"

namespace ballast {

// What the speakers in a data set's records are, in the words that its chat template knows.
class Roles {
 public:
  Roles(const DatasetConfig& dataset, const ChatFormat& format);

  struct Meaning {
    std::string role;
    bool is_call = false;  // the turn's text is a call of tools, as in ShareGPT's `function_call`
  };

  // "Assistant " and "gpt" are "assistant", and "observation" is "tool". The data set's `roles` come first.
  Meaning meaning_of(std::string_view speaker, Account& account) const;

  bool is_trained(const std::string& role) const { return trained_.contains(role); }
  bool trains_only_answers() const { return trained_.size() == 1 && is_trained("assistant"); }

  // Guards against a misspelt "assistant" in roles_to_train. It notes in `account` whether a turn has such a role, so
  // that the data set is refused if no turn in any record does.
  void seek_trained(const Json& messages, Account& account) const;

  // Whether it is neither usual nor trained, and so may be misspelt.
  bool is_unknown(const std::string& role) const;

 private:
  std::string named(std::string_view speaker) const;

  std::map<std::string, std::string> role_of_;
  std::set<std::string> trained_;
  std::set<std::string> kept_;  // these stand as they are, because the config or the template names them
};

}  // namespace ballast
