#include "launcher/common/reports.h"

#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <mutex>
#include <nlohmann/json.hpp>
#include <utility>

namespace ballast::checkpoint {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MirrorCopy, step, held, needed)

}  // namespace ballast::checkpoint

namespace ballast::reports {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Mirrored, copies, rescued, error)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Beat, phase, step, total_steps, collectives, work, save_seconds, signal,
                                   node_collectives, planned_step_seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Message, level, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Result, status, error, is_shared, step, is_alone)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Hello, processes, cpus)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Alive, is_rank_suspended)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Output, line)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Exit, code, signal, was_out_of_memory)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Findings, sees_run_folder, was_given_gpus, gpus, slurm_gpus, gpu_name, host_memory,
                                   shared_memory, interfaces)

namespace {

// A line is "@ballast RANK|PIECE" and then a mark. The pieces add up to JSON, in ASCII: [kind, report].
constexpr std::string_view tag = "@ballast ";
constexpr char more_follows = '+';
constexpr char last_piece = ';';
constexpr size_t piece_bytes = 800;  // srun splits lines at 1024

template <size_t Kind = 0>
Report parse(const nlohmann::json& json) {
  if constexpr (Kind + 1 < std::variant_size_v<Report>) {
    if (json.at(0) != Kind) return parse<Kind + 1>(json);
  }
  return json.at(1).get<std::variant_alternative_t<Kind, Report>>();
}

}  // namespace

std::string encode(int rank, const Report& report) {
  const nlohmann::json json = {report.index(), std::visit([](const auto& it) { return nlohmann::json(it); }, report)};
  const std::string text = json.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
  std::string lines;
  for (size_t at = 0; at < text.size(); at += piece_bytes)
    lines += fmt::format("{}{}|{}{}\n", tag, rank, text.substr(at, piece_bytes),
                         at + piece_bytes < text.size() ? more_follows : last_piece);
  return lines;
}

void send(int rank, const Report& report) {
  static std::mutex mutex;
  const std::string lines = encode(rank, report);
  const std::scoped_lock lock(mutex);
  // A line at a time, which a pipe keeps whole among other threads' output.
  for (std::string_view left = lines; !left.empty();) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(STDOUT_FILENO, left.data(), left.find('\n') + 1));
    if (written <= 0) return;
    left.remove_prefix(static_cast<size_t>(written));
  }
}

std::vector<Received> Decoder::add(std::string_view line) {
  while (line.ends_with('\r')) line.remove_suffix(1);
  std::vector<Received> received;
  const auto add_output = [&](std::string_view text) { received.emplace_back().report = Output{std::string(text)}; };
  const size_t start = line.find(tag);
  const size_t bar = line.find('|', start);
  int rank = -1;
  if (bar != std::string_view::npos) std::from_chars(line.data() + start + tag.size(), line.data() + bar, rank);
  if (rank < 0 || (line.back() != more_follows && line.back() != last_piece)) {
    add_output(line);
    return received;
  }

  if (start > 0) add_output(line.substr(0, start));
  std::string& text = unfinished_[rank];
  text += line.substr(bar + 1, line.size() - bar - 2);
  if (line.back() == more_follows) return received;
  try {
    received.push_back({rank, parse(nlohmann::json::parse(std::exchange(text, {})))});
  } catch (const nlohmann::json::exception&) {
    add_output(line);
  }
  return received;
}

}  // namespace ballast::reports
