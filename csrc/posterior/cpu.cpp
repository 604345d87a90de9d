// The posterior's operators on the CPU.
#include "posterior/cpu/device.h"
#include "posterior/operators.h"

namespace crf::posterior {

CRF_LIBRARY(library) { define_operators(library); }

CRF_LIBRARY_IMPL(CPU, library) { implement_operators(library); }

}  // namespace crf::posterior
