#include "trainer/layers/declarations.h"

#include <algorithm>

namespace ballast {
namespace {

template <typename Thing>
Handle<Thing> append(std::vector<Thing>& list, Thing thing) {
  list.push_back(std::move(thing));
  return {static_cast<int>(list.size()) - 1};
}

}  // namespace

Declarations Declarations::inner(Height height) const {
  Declarations within = *this;
  within.height_ = height;
  within.scope_ = append(declared_.outer_scopes, scope_).index;
  return within;
}

TensorHandle Declarations::tensor(const std::string& name, std::vector<int64_t> shape, DeclaredTensor::Kind kind) {
  return tensor({name, std::move(shape), kind});
}

TensorHandle Declarations::tensor(DeclaredTensor tensor) {
  tensor.name.insert(0, prefix_);
  std::vector<DeclaredTensor>& all = declared_.tensors;
  const auto shared = std::ranges::find_if(
      all, [&](const DeclaredTensor& it) { return it.name == tensor.name && it.group.number == tensor.group.number; });
  if (shared != all.end()) return {static_cast<int>(shared - all.begin())};
  return append(all, std::move(tensor));
}

Handle<DeclaredProduct> Declarations::product(std::vector<TensorHandle> weights, double share) {
  return append(declared_.products, {std::move(weights), height_ != Height::tokens, share});
}

CarriedHandle Declarations::carried(const std::string& name, int64_t columns) {
  std::vector<CarriedBuffer>& all = model_.carried;
  setting("carried", name);
  const auto shared = std::ranges::find(all, name, &CarriedBuffer::name);
  return shared != all.end() ? CarriedHandle{static_cast<int>(shared - all.begin())} : append(all, {name, columns});
}

void Declarations::mixture(int64_t experts, int groups) {
  needs_mixing_kernels();
  setting("groups", groups);
  declared_.experts = experts;
  declared_.groups = groups;
}

BufferHandle Declarations::buffer(BufferShape shape, bool is_saved) {
  return append(declared_.buffers, {shape, height_, is_saved, false, scope_});
}

BufferHandle Declarations::cached(BufferShape shape) {
  return append(declared_.buffers, {shape, height_, false, true, scope_});
}

void Declarations::attention(DeclaredAttention shape) {
  setting("heads", shape.heads);
  setting("window", shape.window.value_or(0));
  declared_.attentions.push_back(shape);
}

Handle<Rotary> Declarations::rotary(const Rotary& rotary) {
  std::vector<Rotary>& all = model_.rotaries;
  const auto index = static_cast<int>(std::ranges::find(all, rotary) - all.begin());
  if (index == std::ssize(all)) all.push_back(rotary);
  setting("rotary table", index);
  return {index};
}

}  // namespace ballast
