// Maps the tensors that transformers has in memory to those in a model's files, which may rename them, and may keep
// each expert's matrices apart.
#pragma once

#include "io/weights/safetensors.h"
#include "trainer/model/architecture.h"

namespace ballast {

// A tensor in a model's files, which holds all or a piece of one of the model's tensors.
struct StoredPart {
  std::string name;
  Shape shape;
};

// The tensors in the files whose elements, end to end, make up `tensor`.
std::vector<StoredPart> stored_parts(const FileLayout& layout, const DeclaredTensor& tensor);

// The index, in Design::file_layouts, of the layout that matches the files best.
int64_t layout_of(const WeightFiles& files, const Architecture& model);

// Renames and splits the tensors of a run's result, so that they have the same layout as the base model's files.
std::vector<TensorSource> laid_out(std::vector<TensorSource> tensors, const Architecture& model, int64_t layout);

}  // namespace ballast
