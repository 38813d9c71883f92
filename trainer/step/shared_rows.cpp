#include "trainer/step/shared_rows.h"

namespace ballast {
namespace {

// Which of a run's columns a matrix has: a head's size of each query head or key head, or one for each query head.
enum class Columns { queries, keys, log_sums };

}  // namespace

// One run of heads on each rank of the group.
class SharedRows::Turn {
 public:
  // `is_touched` has an entry for each key head, which says that its gradient holds an earlier run's.
  Turn(SharedRows& rows, std::span<const HeadRun> runs, const AttentionSpec& spec, const std::vector<bool>& is_touched)
      : rows_(rows),
        rank_(rows.rank_),
        runs_(runs),
        head_size_(spec.head_size),
        is_touched_(is_touched),
        edges_(rows.group_.token_edges(spec.sample_edges.back())) {
    const HeadRun& own = runs[index()];
    const auto sizes = whole_heads_bytes({head_size_, own.count, own.keys}, edges_.back(), rank_.compute_type);
    int64_t used = 0;
    for (size_t at = 0; Matrix* matrix : {&q, &y, &dq, &dy, &k, &v, &dk, &dv, &log_sums}) {
      const Columns kind = std::array{Columns::queries, Columns::keys, Columns::log_sums}[at / 4];
      *matrix = {slice(rank_.memory[rows.buffers_.whole_heads], used, sizes[at]), type_of(index(), kind), edges_.back(),
                 columns_of(index(), kind).count};
      used += sizes[at++];
    }
  }

  bool has_heads() const { return runs_[index()].count > 0; }

  // From the rank's own tokens of every head, to every token of its own heads.
  void collect(ConstMatrix own, Columns kind, Matrix whole) const {
    const std::vector<Matrix> packed = packed_parts(kind);
    std::vector<Trade> trades;
    for (int member = 0; member < std::ssize(runs_); ++member) {
      const Range columns = columns_of(member, kind);
      if (columns.count > 0) kernels().convert(own.column_range(columns.first, columns.count), packed[member]);
      trades.push_back({member, packed[member].bytes(), tokens_of(member, whole).bytes()});
    }
    rows_.exchange(std::move(trades));
  }

  // The reverse. Several runs may read one key head, and then their gradients add up.
  void hand_back(Matrix whole, Columns kind, Matrix own) const {
    const std::vector<Matrix> packed = packed_parts(kind);
    std::vector<Trade> trades;
    trades.reserve(runs_.size());
    for (int member = 0; member < std::ssize(runs_); ++member)
      trades.push_back({member, tokens_of(member, whole).bytes(), packed[member].bytes()});
    rows_.exchange(std::move(trades));
    std::vector<bool> is_touched = is_touched_;
    for (int member = 0; member < std::ssize(runs_); ++member) {
      const Range columns = columns_of(member, kind);
      if (columns.count == 0) continue;
      const bool adds = kind == Columns::keys && is_touched[runs_[member].first_key];
      kernels().scale(packed[member], own.column_range(columns.first, columns.count), 1,
                      adds ? Write::add : Write::replace);
      is_touched[runs_[member].first_key] = true;
    }
  }

  Matrix q, y, dq, dy, k, v, dk, dv, log_sums;  // all the tokens of this rank's run

 private:
  int index() const { return rows_.group_.index(); }
  Kernels& kernels() const { return rank_.device.kernels(Stream::compute); }
  Matrix tokens_of(int member, Matrix whole) const {
    return whole.row_range(edges_[member], edges_[member + 1] - edges_[member]);
  }

  NumberType type_of(int member, Columns kind) const {
    return kind == Columns::log_sums ? NumberType::fp32 : rank_.job.compute_type(rows_.group_.first_rank() + member);
  }

  Range columns_of(int member, Columns kind) const {
    const HeadRun& run = runs_[member];
    if (kind == Columns::keys) return {run.first_key * head_size_, run.keys * head_size_};
    const int64_t width = kind == Columns::queries ? head_size_ : 1;
    return {run.first * width, run.count * width};
  }

  // This rank's tokens of each rank's run, as dense matrices.
  std::vector<Matrix> packed_parts(Columns kind) const {
    Bytes left = rank_.memory[rows_.buffers_.packed_heads];
    std::vector<Matrix> parts;
    for (int member = 0; member < std::ssize(runs_); ++member) {
      const Matrix& part = parts.emplace_back(left, type_of(member, kind), edges_[index() + 1] - edges_[index()],
                                              columns_of(member, kind).count);
      left = left.subspan(round_up(std::ssize(part.bytes()), buffer_alignment));
    }
    return parts;
  }

  SharedRows& rows_;
  RankState& rank_;
  std::span<const HeadRun> runs_;
  int64_t head_size_;
  const std::vector<bool>& is_touched_;
  std::vector<int64_t> edges_;
};

void SharedRows::exchange(std::vector<Trade> trades) {
  Device& device = rank_.device;
  const Trade own = trades[group_.index()];
  trades.erase(trades.begin() + group_.index());
  for (Trade& trade : trades) trade.peer += group_.first_rank();
  device.follow(Stream::network, Stream::compute);
  rank_.all_ranks->exchange(std::move(trades));
  device.copy(Stream::compute, own.outgoing, own.incoming);
  const Timestamp start = device.stamp(Stream::compute);
  device.follow(Stream::compute, Stream::network);
  waits_.emplace_back(start, device.stamp(Stream::compute));
}

void SharedRows::for_turns(const Heads& heads, const AttentionSpec& spec,
                           const std::function<void(const Turn&)>& work) {
  std::vector<bool> is_touched(heads.keys.columns / spec.head_size);
  for (const std::vector<HeadRun>& runs :
       group_.turns(heads.queries.columns / spec.head_size, std::ssize(is_touched))) {
    const Turn turn(*this, runs, spec, is_touched);
    turn.collect(heads.queries, Columns::queries, turn.q);
    turn.collect(heads.keys, Columns::keys, turn.k);
    turn.collect(heads.values, Columns::keys, turn.v);
    work(turn);
    for (const HeadRun& run : runs)
      if (run.count > 0) is_touched[run.first_key] = true;
  }
}

void SharedRows::forward(const Heads& heads, Matrix y, Matrix log_sums, const AttentionSpec& spec) {
  for_turns(heads, spec, [&](const Turn& it) {
    if (it.has_heads())
      rank_.device.kernels(Stream::compute)
          .attention(it.q, it.k, it.v, it.y, it.log_sums, rank_.memory[buffers_.attention_workspace], spec);
    it.hand_back(it.y, Columns::queries, y);
    it.hand_back(it.log_sums, Columns::log_sums, log_sums);
  });
}

// The heads cross again, as keeping them from the forward pass would take as much memory as the rank's own tokens do.
void SharedRows::backward(const Heads& heads, ConstMatrix y, ConstMatrix log_sums, ConstMatrix dy, const Heads& d_heads,
                          const AttentionSpec& spec) {
  for_turns(heads, spec, [&](const Turn& it) {
    it.collect(y, Columns::queries, it.y);
    it.collect(dy, Columns::queries, it.dy);
    it.collect(log_sums, Columns::log_sums, it.log_sums);
    if (it.has_heads())
      rank_.device.kernels(Stream::compute)
          .attention_backward(it.q, it.k, it.v, it.y, it.log_sums, it.dy, it.dq, it.dk, it.dv,
                              rank_.memory[buffers_.attention_workspace], spec);
    it.hand_back(it.dq, Columns::queries, d_heads.queries);
    it.hand_back(it.dk, Columns::keys, d_heads.keys);
    it.hand_back(it.dv, Columns::keys, d_heads.values);
  });
}

void SharedRows::sum_row_shares(const MicroBatch& batch) {
  if (buffers_.members_shares.bytes == 0) return;
  const Matrix sums = batch.tokens.row_shares;
  const auto part_of = [&](int member) {
    return Matrix(rank_.memory.at(buffers_.members_shares, member), sums.type, sums.rows, sums.columns);
  };
  std::vector<Trade> trades;
  trades.reserve(group_.size());
  for (int member = 0; member < group_.size(); ++member)
    trades.push_back({member, sums.bytes(), part_of(member).bytes()});
  exchange(std::move(trades));
  waits_.pop_back();  // this wait lies outside the time that the step counts as busy
  for (int member = 0; member < group_.size(); ++member)
    rank_.device.kernels(Stream::compute).scale(part_of(member), sums, 1, member == 0 ? Write::replace : Write::add);
}

}  // namespace ballast
