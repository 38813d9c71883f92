#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "io/json.h"

namespace ballast {

// Typed access to a JSON object of settings, such as config.json. A key whose value is null counts as unset. A missing
// key with no fallback, or a value of the wrong type, throws an InputError that names the file and the key.
class JsonSettings {
 public:
  explicit JsonSettings(const fs::path& file);
  // `origin` is the object's name in messages.
  JsonSettings(std::string origin, Json object);

  std::vector<std::string> keys() const;  // only the keys that are set
  bool has(const std::string& key) const;

  // Whether the key holds anything but null, false, zero or an empty value.
  bool is_on(const std::string& key) const;

  const Json& value(const std::string& key) const;
  int64_t integer(const std::string& key) const;
  int64_t size(const std::string& key, std::optional<int64_t> fallback = {}) const;  // from 1 to 2^24
  double number(const std::string& key, std::optional<double> fallback = {}) const;
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::optional<std::string>& fallback = {}) const;
  std::vector<std::string> texts(const std::string& key) const;  // empty if unset
  std::vector<double> numbers(const std::string& key) const;
  JsonSettings section(const std::string& key) const;  // empty if unset

  // Returns a copy with defaults, which are given as the text of a JSON object. A default fills in only for a key that
  // is absent, and not for one that is null.
  JsonSettings with_defaults(std::string_view defaults) const;
  // Returns a copy that also has those keys of `lower` that are absent here.
  JsonSettings over(const JsonSettings& lower) const;

  // Every key that is asked for is noted as read, in a list that an object shares with its sections and their copies.
  // This notes further `keys`, which are separated by spaces.
  void note_as_read(std::string_view keys) const;
  std::vector<std::string> unread_keys() const;  // the keys that are set, and were never noted as read
  std::string name_of(const std::string& key) const { return prefix_ + key; }

  // Throws an InputError that gives the file, the key and its value, followed by `problem`.
  [[noreturn]] void refuse(const std::string& key, std::string_view problem) const;
  // For two spellings of one setting in the same file: throws InputError if both are set and their values differ.
  void require_same(const std::string& key, const JsonSettings& other, const std::string& other_key) const;

 private:
  JsonSettings holding(Json object) const;

  std::string origin_;
  std::string prefix_;
  std::shared_ptr<const Json> object_;
  std::shared_ptr<std::set<std::string>> read_ = std::make_shared<std::set<std::string>>();
};

// Whether `word` is one of `words`, which have spaces between them.
bool is_among(std::string_view words, std::string_view word);

}  // namespace ballast
