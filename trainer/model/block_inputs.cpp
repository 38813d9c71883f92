#include "trainer/model/block_inputs.h"

namespace ballast {

Matrix BlockInputs::kept(int64_t block, const MicroBatch& batch) const {
  const ActivationBuffers& buffers = rank_.buffers.activations;
  return rank_.matrix(buffers.block_inputs, batch.tokens(), batch.hidden.columns,
                      block * buffers.hidden.count + batch.index);
}

Matrix BlockInputs::next_passage(const MicroBatch& batch) {
  passage_ = 1 - passage_;
  return rank_.matrix(rank_.buffers.activations.passing_inputs, batch.tokens(), batch.hidden.columns, passage_);
}

void BlockInputs::save(int64_t block, const MicroBatch& batch) {
  Device& device = rank_.device;
  if (!rank_.settings.offload_activations) {
    device.copy(Stream::compute, batch.hidden.bytes(), kept(block, batch).bytes());
    return;
  }
  const Bytes passage = next_passage(batch).bytes();
  device.wait(Stream::compute, free_[passage_]);
  device.copy(Stream::compute, batch.hidden.bytes(), passage);
  device.follow(Stream::activations, Stream::compute);
  device.copy(Stream::activations, passage, kept(block, batch).bytes());
  free_[passage_] = device.record(Stream::activations);
}

ConstMatrix BlockInputs::restore(int64_t block, const MicroBatch& batch) {
  if (!rank_.settings.offload_activations) return kept(block, batch);
  // The host queues work well ahead of the device, so this copy starts while the input before it is still in use.
  Device& device = rank_.device;
  const Matrix passage = next_passage(batch);
  device.wait(Stream::activations, free_[passage_]);
  device.copy(Stream::activations, kept(block, batch).bytes(), passage.bytes());
  device.follow(Stream::compute, Stream::activations);
  return passage;
}

void BlockInputs::release() { free_[passage_] = rank_.device.record(Stream::compute); }

}  // namespace ballast
