#pragma once

#include <sys/types.h>

#include <csignal>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/progress.h"

namespace ballast {

using Words = std::vector<std::string>;
using Environment = std::map<std::string, std::string>;

Environment own_environment();

inline Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// No shell reads the words. The first is looked for on this process's PATH.
struct Invocation {
  Words words;
  Environment environment = own_environment();
  bool blocks_signals = false;  // so that a signal which is sent to the whole job doesn't end the child
};

// Replaces this process.
[[noreturn]] void become(Invocation invocation);

struct Ending {
  int code = 0;
  int signal = 0;  // that killed it, if one did

  bool is_success() const { return code == 0 && signal == 0; }
  std::string text() const;  // "exited with status 1", "was killed by signal 9 (Killed)"
};

// A child in a session of its own, so that a Ctrl-C reaches only the parent, which decides what follows. Its stdout and
// stderr are one pipe. No call blocks, but for `wait_for_output` and the destructor.
class Process {
 public:
  // The child gets `if_orphaned` when the calling thread dies. Throws InputError if it can't be started.
  explicit Process(const Invocation& invocation, int if_orphaned = SIGTERM);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();  // terminates it, and waits

  pid_t id() const { return id_; }

  void wait_for_output(double seconds) const;
  // The lines that have arrived. Once `ending` has told of the end, the next call returns all that is left.
  std::vector<std::string> read_lines();
  void send(std::string_view text) const;  // to its stdin; dropped if it isn't reading

  void signal(int number) const;
  void terminate();  // SIGTERM now, and SIGKILL from `ending` if that hasn't worked in a few seconds
  std::optional<Ending> ending();
  bool is_suspended() const { return is_suspended_; }  // as `ending` last found it

 private:
  pid_t id_ = 0;
  int input_ = -1;
  int output_ = -1;
  bool is_drained_ = false;
  bool is_suspended_ = false;
  std::string partial_line_;
  std::optional<Stopwatch> terminated_;
  std::optional<Ending> ending_;
};

struct Finished {
  bool is_success = false;
  std::vector<std::string> lines;

  std::string text() const;
};

// A command that takes longer than `seconds` is ended, and has failed.
Finished run_to_end(const Invocation& invocation, double seconds);

// When a process of this host started, which tells it from a later one with the same id. Empty if there is none, if it
// is hidden, or if it has died and only waits for its parent.
std::string start_time_of(pid_t process);

}  // namespace ballast
