// The CUDA primitives that dual numbers need: each is the plain one, twice.
#pragma once

#include "core/cuda/reduce.h"
#include "core/dual.h"

namespace crf::cuda {

template <class Part>
CRF_DEVICE Dual<Part> warp_reduce(Dual<Part> x, Add add) {
  return {warp_reduce(x.value, add), warp_reduce(x.tangent, add)};
}

template <class Part>
CRF_DEVICE Dual<Part> block_reduce(Dual<Part> x, Add add) {
  return {block_reduce(x.value, add), block_reduce(x.tangent, add)};
}

template <class Scalar>
CRF_DEVICE void store_if(bool wanted, DualPointer<Scalar> address, Dual<Scalar> x) {
  store_if(wanted, address.value, x.value), store_if(wanted, address.tangent, x.tangent);
}

}  // namespace crf::cuda
