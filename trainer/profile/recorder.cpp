#include "trainer/profile/recorder.h"

namespace ballast::profile {

void Recorder::drain() {
  for (size_t stream = 0; stream < stream_count; ++stream) device_.drain(static_cast<Stream>(stream));
}

void Recorder::start() {
  drain();
  origin_ = device_.stamp(Stream::compute);
  drain();
  host_origin_ = Clock::now();
}

// A GPU's clock can't be read from the host's stream.
Timestamp Recorder::stamp(Stream stream) {
  if (lane_of(stream) != Stream::host) return device_.stamp(stream);
  const auto time = std::make_shared<double>();
  device_.submit(stream, {}, [this, time] { *time = seconds(); });
  return time;
}

double Recorder::seconds_at(Stream stream, const Timestamp& time) const {
  return stream == Stream::host ? *static_cast<const double*>(time.get()) : device_.seconds_between(origin_, time);
}

std::vector<Span> Recorder::finish() {
  drain();
  std::vector<Span> spans;
  spans.reserve(pending_.size());
  for (const Pending& it : pending_)
    spans.push_back({it.operation, it.stream, seconds_at(it.stream, it.start), seconds_at(it.stream, it.end)});
  pending_.clear();
  origin_.reset();
  return spans;
}

}  // namespace ballast::profile
