#include "trainer/step/block_inputs.h"

namespace ballast {

Matrix BlockInputs::matrix_in(const Buffer& buffer, int64_t index, const MicroBatch& batch) const {
  return {memory_.at(buffer, index), batch.hidden.type, batch.hidden.rows, batch.hidden.columns};
}

bool BlockInputs::offloads(int64_t block) const {
  return block * buffers_.hidden.count < buffers_.block_inputs[0].count + buffers_.block_inputs[1].count;
}

Matrix BlockInputs::kept(int64_t block, const MicroBatch& batch) const {
  int64_t index = block * buffers_.hidden.count + batch.index;
  const Buffer* place = buffers_.block_inputs.data();
  for (; index >= place->count; ++place) index -= place->count;
  return matrix_in(*place, index, batch);
}

Matrix BlockInputs::next_passing(const MicroBatch& batch) {
  turn_ = 1 - turn_;
  return matrix_in(buffers_.passing_inputs, turn_, batch);
}

void BlockInputs::save(int64_t block, const MicroBatch& batch) {
  if (!offloads(block)) {
    device_.copy(Stream::compute, batch.hidden.bytes(), kept(block, batch).bytes());
    return;
  }
  const Bytes passing = next_passing(batch).bytes();
  device_.wait(Stream::compute, free_[turn_]);
  device_.copy(Stream::compute, batch.hidden.bytes(), passing);
  device_.follow(Stream::activations, Stream::compute);
  passage_.store(Stream::activations, passing, kept(block, batch).bytes());
  free_[turn_] = device_.record(Stream::activations);
}

ConstMatrix BlockInputs::restore(int64_t block, const MicroBatch& batch) {
  is_passing_ = offloads(block);
  if (!is_passing_) return kept(block, batch);
  // The host queues work well ahead of the device, so this copy starts while the input before it is still in use.
  const Matrix passing = next_passing(batch);
  device_.wait(Stream::activations, free_[turn_]);
  passage_.load(Stream::activations, kept(block, batch).bytes(), passing.bytes());
  device_.follow(Stream::compute, Stream::activations);
  return passing;
}

void BlockInputs::release() {
  if (is_passing_) free_[turn_] = device_.record(Stream::compute);
}

}  // namespace ballast
