#include "trainer/profile/recorded_device.h"

namespace ballast::profile {
namespace {

Work work_of(std::string_view kernel) {
  if (kernel == "matmul" || kernel == "multiply_by_experts") return Work::matmul;
  if (kernel.starts_with("attention") || kernel == "capped_softmax" || kernel.starts_with("delta_rule"))
    return Work::attention;
  const bool updates = kernel.starts_with("adamw") || kernel.starts_with("factored") || kernel == "sum_squares";
  return updates ? Work::optimizer : Work::element_wise;
}

template <typename Byte>
int64_t bytes_of(MatrixView<Byte> operand) {
  return operand.rows * operand.columns * size_of(operand.type);
}
int64_t bytes_of(const auto& operand) { return std::ssize(access_of(operand).bytes); }

std::array<int64_t, 3> shape_of(ConstMatrix a, ConstMatrix /*b*/, Matrix c, Product product) {
  return {c.rows, c.columns, product.transpose_a ? a.rows : a.columns / product.parts};
}
std::array<int64_t, 3> shape_of(const auto&... /*operands*/) { return {}; }

// Every operation goes through here, so that a wait can be put down to the work that it waits for.
struct Tap {
  void pass(Stream stream, const Operation& operation, const auto& issue) {
    // A copy on the network's stream is a part of the collective beside it.
    if (stream != Stream::network || operation.work != Work::copy) latest[static_cast<size_t>(stream)] = operation.work;
    recorder.time(stream, operation, issue);
  }

  Recorder recorder;
  std::array<Work, stream_count> latest{Work::copy,   Work::copy,      Work::copy, Work::copy,
                                        Work::gather, Work::optimizer, Work::copy};
};

class TappedKernels final : public Forwarding<TappedKernels> {
 public:
  TappedKernels(Tap& tap, Device& device, Stream stream) : tap_(tap), inner_(device.kernels(stream)), stream_(stream) {}

  void forward(std::string_view name, auto kernel, const auto&... operands) {
    tap_.pass(stream_, {name, work_of(name), false, (bytes_of(operands) + ...), shape_of(operands...)},
              [&] { (inner_.*kernel)(operands...); });
  }

 private:
  Tap& tap_;
  Kernels& inner_;
  Stream stream_;
};

class TappedCommunicator final : public Communicator {
 public:
  TappedCommunicator(Tap& tap, std::unique_ptr<Communicator> inner)
      : Communicator(inner->group()), tap_(tap), inner_(std::move(inner)) {}

  void gather(Bytes whole, std::vector<int64_t> edges) override {
    pass({"gather", Work::gather, false, edges.back()}, [&] { inner_->gather(whole, std::move(edges)); });
  }
  void reduce(std::span<float> whole, std::vector<int64_t> edges) override {
    pass({"reduce", Work::reduction, false, edges.back() * int64_t{sizeof(float)}},
         [&] { inner_->reduce(whole, std::move(edges)); });
  }
  void all_reduce(std::span<float> whole) override {
    pass({"all_reduce", Work::reduction, false, bytes_of(whole)}, [&] { inner_->all_reduce(whole); });
  }
  void exchange(std::vector<Trade> trades) override {
    int64_t received = 0;
    for (const Trade& trade : trades) received += std::ssize(trade.incoming);
    pass({"exchange", Work::gather, false, received}, [&] { inner_->exchange(std::move(trades)); });
  }

 private:
  void pass(const Operation& operation, const auto& issue) {
    group().size == 1 ? issue() : tap_.pass(Stream::network, operation, issue);
  }

  Tap& tap_;
  std::unique_ptr<Communicator> inner_;
};

class TappedDevice final : public RecordedDevice {
 public:
  explicit TappedDevice(Device& inner) : inner_(inner), tap_{Recorder(inner)} {}

  Recorder& recorder() override { return tap_.recorder; }
  std::unique_ptr<Communicator> recorded(std::unique_ptr<Communicator> inner) override {
    return std::make_unique<TappedCommunicator>(tap_, std::move(inner));
  }

  Kernels& kernels(Stream stream) override { return stream == Stream::host ? host_kernels_ : device_kernels_; }
  void copy(Stream stream, ConstBytes from, Bytes to) override {
    tap_.pass(stream, {"copy", Work::copy, false, std::ssize(from)}, [&] { inner_.copy(stream, from, to); });
  }
  void zero(Stream stream, Bytes bytes) override {
    tap_.pass(stream, {"zero", Work::copy, false, std::ssize(bytes)}, [&] { inner_.zero(stream, bytes); });
  }
  Event record(Stream stream) override {
    return std::make_shared<Point>(Point{inner_.record(stream), stream, tap_.latest[static_cast<size_t>(stream)]});
  }

  DeviceKind kind() const override { return inner_.kind(); }
  Bytes allocate(Place place, int64_t bytes) override { return inner_.allocate(place, bytes); }
  int64_t peak_bytes() const override { return inner_.peak_bytes(); }
  std::optional<int64_t> touched_bytes() const override { return inner_.touched_bytes(); }
  void submit(Stream stream, std::vector<Access> accesses, std::function<void()> work) override {
    inner_.submit(stream, std::move(accesses), std::move(work));
  }
  Timestamp stamp(Stream stream) override { return inner_.stamp(stream); }
  double seconds_between(const Timestamp& start, const Timestamp& end) const override {
    return inner_.seconds_between(start, end);
  }
  ConstBytes fetch(ConstBytes from, Bytes pinned) override { return inner_.fetch(from, pinned); }
  void note_direct_access(Access access) override { inner_.note_direct_access(access); }

 private:
  struct Point {
    Event event;
    Stream stream;
    Work after;
  };

  // Only the waits that leave the arithmetic idle are recorded.
  void pass_wait(Stream stream, const Event& event, const auto& issue) {
    if (!event) return;
    const Point& point = *static_cast<const Point*>(event.get());
    if (recorder().lane_of(stream) != Stream::compute || recorder().lane_of(point.stream) == Stream::compute)
      return issue(point.event);
    recorder().time(Stream::compute, {"wait", point.after, true}, [&] { issue(point.event); });
  }

  void block(Stream stream, const Event& event, Caller caller) override {
    pass_wait(stream, event, [&](const Event& own) { inner_.wait(stream, own, caller); });
  }
  void block_caller(const Event& event, Caller caller) override {
    pass_wait(Stream::compute, event, [&](const Event& own) { inner_.synchronize(own, caller); });
  }

  Device& inner_;
  Tap tap_;
  TappedKernels device_kernels_{tap_, inner_, Stream::compute};
  TappedKernels host_kernels_{tap_, inner_, Stream::host};
};

}  // namespace

std::unique_ptr<RecordedDevice> make_recorded_device(Device& inner) { return std::make_unique<TappedDevice>(inner); }

}  // namespace ballast::profile
