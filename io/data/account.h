#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "io/rules.h"

// Collects what reading a data set left out, corrected or couldn't find, for the report on the prepared data. Each
// record gets an Account, and a Ledger adds them up.
namespace ballast {

// What the user should be told about the reading of one record.
class Account {
 public:
  Account() = default;
  explicit Account(Rules rules) : rules_(rules) {}

  // The report goes on with how many records it applies to: "The format leaves out `input`" + " in 3 records".
  void remark(std::string text) { remarks_.try_emplace(std::move(text)); }

  // Returns whether to apply a correction that the first release lacked. A run that began under that release's rules
  // goes on without the correction, and its report says "A fresh run would " + `behave`.
  bool corrects(std::string_view behave);

  // Throws an InputError. A run under the first release's rules, which accepted such records, gets only a remark.
  void refuse(const std::string& problem);

  // These note that the record has, or lacks, the field that a setting names. The Ledger refuses the setting, with
  // `problem`, only if no record has the field.
  void find(std::string_view setting) { absences_[std::string(setting)].clear(); }
  void miss(std::string_view setting, const std::string& problem) {
    absences_.try_emplace(std::string(setting), problem);
  }

 private:
  friend class Ledger;

  Rules rules_ = Rules::current;
  std::map<std::string, std::string> remarks_;   // each with its detail, which may be empty
  std::map<std::string, std::string> absences_;  // for each setting; empty if its field was found
};

// The accounts of a data set's records, added up in file order.
class Ledger {
 public:
  explicit Ledger(Rules rules) : rules_(rules) {}

  void add(const Account& account);

  // The report's lines, each after a line break. Refuses a setting that names a field which no record has.
  std::string close(std::string_view data_set) const;

 private:
  struct Entry {
    int64_t count;
    int64_t first;
    std::string detail;
  };

  Rules rules_;
  int64_t records_ = 0;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> absences_;
};

}  // namespace ballast
