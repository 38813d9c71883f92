#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "trainer/model/base_weights.h"

namespace ballast {

// For each of `ids`, counts the other rows of `matrix` that are nearly the same as the id's row, which means within a
// tenth of the usual distance between two rows. Tokens that were never trained tend to have such rows. Ids with no
// lookalike are left out. Reads the matrix once, in pieces of bounded size.
std::map<int32_t, int64_t> count_lookalike_rows(const BaseWeights& weights, const std::string& matrix,
                                                const std::vector<int32_t>& ids);

}  // namespace ballast
