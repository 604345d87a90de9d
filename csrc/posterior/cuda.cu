// The posterior's operators on CUDA.
#include "posterior/cuda/device.h"
#include "posterior/operators.h"

namespace crf::posterior {

CRF_LIBRARY(library) { define_operators(library); }

CRF_CUDA_LIBRARY_IMPL(library) { implement_operators(library); }

}  // namespace crf::posterior
