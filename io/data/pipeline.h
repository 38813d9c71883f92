#pragma once

#include <functional>

#include "io/data/encoder.h"
#include "io/data/source.h"

namespace ballast {

// The number of cores in this process's affinity mask.
int usable_cores();

// Encodes a source's records on `thread_count` threads, showing progress. `consume` gets the samples in file order, one
// call at a time, and an error is that of the first bad record, so nothing depends on the number of threads.
void encode_source(const Source& source, const Encoder& encode, int thread_count,
                   const std::function<void(const EncodedSample&)>& consume, int64_t sampling_seed = 0);

}  // namespace ballast
