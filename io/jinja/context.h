#pragma once

#include <algorithm>
#include <array>
#include <ctime>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "io/jinja/limits.h"
#include "io/jinja/problem.h"
#include "io/jinja/value.h"

namespace ballast::jinja {

// The memory and the budget of one rendering. Values are carved from large blocks and freed all together, so copying
// one costs nothing, and cycles or long chains of them are harmless.
class Context {
 public:
  explicit Context(std::time_t now) : now_(now) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  // Counts one level of recursion for as long as it lives.
  class Level {
   public:
    explicit Level(Context& context) : context_(context) {
      context.spend(1);
      if (++context.depth_ > limits::depth) fail("macros or values are nested over {} levels deep", limits::depth);
    }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --context_.depth_; }

   private:
    Context& context_;
  };

  std::time_t now() const { return now_; }
  void spend(size_t steps) {
    if (steps > steps_left_) fail("rendering takes over {} steps", limits::steps);
    steps_left_ -= steps;
  }
  void scan(size_t bytes) { spend(bytes / 32); }

  template <typename T>
  T* reserve(size_t count) {
    return static_cast<T*>(allocate(std::min(count, limits::memory_bytes) * sizeof(T)));
  }
  template <typename T, typename... Args>
  T* make(Args&&... arguments) {
    return new (reserve<T>(1)) T(std::forward<Args>(arguments)...);
  }

  Value string(std::string_view text, bool markup = false);  // a copy
  Value tuple(std::initializer_list<Value> items);
  Value generator(Items items) { return Value::object(make<Generator>(items)); }

  // Returns `left` followed by `right`. Adding to the same text again and again takes linear time and memory.
  std::string_view joined(std::string_view left, std::string_view right);

 private:
  struct Room {  // free bytes
    char* begin = nullptr;
    size_t size = 0;
    bool extend(std::string_view left, std::string_view right);
  };

  void* allocate(size_t bytes);

  std::time_t now_;
  size_t steps_left_ = limits::steps;
  int depth_ = 0;
  size_t bytes_held_ = 0;
  std::vector<void*> blocks_;
  Room room_;
  std::array<Room, 16> tails_{};  // behind the long texts that were joined last
  size_t tails_made_ = 0;
};

// An array that grows in a Context's memory, and whose contents outlive it.
template <typename T>
class Builder {
 public:
  explicit Builder(Context& context, size_t capacity = 0)
      : context_(context), data_(context.reserve<T>(capacity)), capacity_(capacity) {}

  void add(const T& item) {
    if (size_ == capacity_) {
      capacity_ = 2 * capacity_ + 4;
      T* larger = context_.reserve<T>(capacity_);
      std::copy_n(data_, size_, larger);
      data_ = larger;
    }
    new (data_ + size_++) T(item);
  }
  size_t size() const { return size_; }
  std::span<T> all() const { return {data_, size_}; }

 private:
  Context& context_;
  T* data_;
  size_t capacity_;
  size_t size_ = 0;
};

inline void check_text_size(size_t bytes) {
  if (bytes > limits::text_bytes) fail("the text grows beyond {} MiB", limits::text_bytes >> 20);
}

inline void append(std::string& out, std::string_view text) {
  check_text_size(out.size() + text.size());
  out += text;
}

}  // namespace ballast::jinja
