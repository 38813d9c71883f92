#include "tests/kernels/host_gpu.h"

#include <boost/context/fiber.hpp>
#include <numeric>

#include "trainer/kernels/gpu/gpu_kernels.h"
#include "trainer/kernels/reference.h"

namespace ballast::test {
namespace {

using boost::context::fiber;

constexpr int lanes = 29;  // so that no size divides evenly

// Each lane runs alone until its next sum. So a lane that reads what another writes, with no sum between, goes wrong.
struct Meeting {
  std::array<double, lanes> offered{}, settled{};
  fiber scheduler;
};

class Team {
 public:
  Team(Meeting& meeting, int lane) : meeting_(&meeting), lane_(lane) {}

  static int size() { return lanes; }
  int lane() const { return lane_; }

  template <typename T>
  T sum(T value) const {
    const auto& all = meet(value);
    return std::accumulate(all.begin(), all.end(), T{0}, [](T sum, double one) { return sum + static_cast<T>(one); });
  }
  float max(float value) const {
    const auto& all = meet(value);
    return static_cast<float>(
        std::accumulate(all.begin(), all.end(), all[0], [](double a, double b) { return std::fmax(a, b); }));
  }

 private:
  const std::array<double, lanes>& meet(double value) const {
    meeting_->offered[lane_] = value;
    meeting_->scheduler = std::move(meeting_->scheduler).resume();
    return meeting_->settled;
  }

  Meeting* meeting_;
  int lane_;
};

struct HostLauncher {
  int64_t in_order(int64_t index, int64_t count) const { return reversed ? count - 1 - index : index; }

  void each(int64_t rows, int64_t columns, const auto& body) const {
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t column = 0; column < columns; ++column) body(in_order(row, rows), in_order(column, columns));
  }

  void teams(int64_t count, const auto& body) const {
    run_lanes([&](Team team) {
      for (int64_t index = 0; index < count; ++index) body(team, in_order(index, count));
    });
  }

  void run_lanes(const std::function<void(Team)>& work) const {
    Meeting meeting;
    std::vector<fiber> running;
    running.reserve(lanes);
    for (int turn = 0; turn < lanes; ++turn) {
      running.emplace_back([&, turn](fiber&& scheduler) {
        meeting.scheduler = std::move(scheduler);
        work(Team(meeting, static_cast<int>(in_order(turn, lanes))));
        return std::move(meeting.scheduler);
      });
    }
    for (int64_t waiting = lanes; waiting > 0; meeting.settled = meeting.offered) {
      for (fiber& lane : running) lane = std::move(lane).resume();
      waiting = std::ranges::count_if(running, [](const fiber& lane) { return static_cast<bool>(lane); });
      if (waiting % lanes != 0) throw std::logic_error("only some lanes reached a sum, which would hang a GPU");
    }
  }

  // Element (i, j) of a column-major matrix is at i + j * leading, so as rows it reads as its transpose.
  static ConstMatrix transpose_of(const void* data, NumberType type, int leading, int rows, int columns) {
    if (leading < rows || rows < 1 || columns < 1) throw std::logic_error("cuBLAS would refuse these sizes");
    const ConstBytes bytes(static_cast<const std::byte*>(data), size_t{1} * leading * columns * size_of(type));
    return ConstMatrix(bytes, type, columns, leading).column_range(0, rows);
  }

  static void multiply(const gpu::BlasProduct& it) {
    if (it.a.type != it.b.type || (it.c_type != it.a.type && it.c_type != NumberType::fp32))
      throw std::logic_error("cuBLAS would refuse these types");
    const auto operand = [](const gpu::BlasProduct::Operand& x, int rows, int columns) {
      return x.transposed ? transpose_of(x.data, x.type, x.leading, columns, rows)
                          : transpose_of(x.data, x.type, x.leading, rows, columns);
    };
    const ConstMatrix shape = transpose_of(it.c, it.c_type, it.c_leading, it.m, it.n);
    const Matrix c({static_cast<std::byte*>(it.c), size_t{1} * it.c_leading * it.n * size_of(it.c_type)}, it.c_type,
                   shape.rows, shape.stride);
    reference_kernels().matmul(
        operand(it.b, it.k, it.n), operand(it.a, it.m, it.k), c.column_range(0, it.m),
        {it.b.transposed, it.a.transposed, it.alpha, it.beta == 0 ? Write::replace : Write::add});
  }

  bool reversed;
};

}  // namespace

std::unique_ptr<Kernels> gpu_kernels_on_host(int capability, bool reversed) {
  static const gpu::Levels levels = gpu::Resident::levels();
  static std::vector<double> partial_sums(8192);  // too few for a row each, so that teams take turns
  std::ranges::fill(partial_sums, std::numeric_limits<double>::quiet_NaN());
  gpu::register_attention_stand_ins();
  return std::make_unique<gpu::GpuKernels<HostLauncher>>(
      HostLauncher{reversed}, gpu::Resident{&levels, std::as_writable_bytes(std::span(partial_sums))},
      gpu::PackedAttention{capability});
}

}  // namespace ballast::test
