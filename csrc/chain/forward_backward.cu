// The chain's forward_backward and scale_ operators on CUDA, and the library's schemas.
#include "chain/cuda/forward_backward.h"
#include "chain/cuda/scale.h"
#include "chain/operators.h"
#include "core/cuda/binding.h"

namespace crf::chain::cuda {
namespace {

ValuesAndGradients values_and_gradients(Tensor emissions, Tensor transitions, OptionalTensor start,
                                        OptionalTensor end, OptionalTensor mask,
                                        OptionalTensor offsets, bool time_major,
                                        OptionalTensor tags, OptionalTensor weights, double factor,
                                        bool reduce, int64_t wanted) {
  const DeviceScope scope(emissions);
  const Inputs inputs(emissions, transitions, start, end, mask, offsets, time_major, tags);
  return with_scalar(inputs.dtype, [&]<class Scalar>(Scalar) {
    const auto problem = inputs.problem<Scalar>(true);
    const Outputs outputs(inputs, weights, factor, reduce, wanted);
    const auto gradients = outputs.gradients<Scalar>();
    const int64_t bytes = forward_backward_bytes(scope.queue, problem, gradients);
    const Tensor scratch = empty({bytes}, ScalarType::Byte, emissions);
    forward_backward(scope.queue, problem, gradients, pointer<Scalar>(outputs.values),
                     scratch.data_ptr(), {factor, reduce});
    return outputs.tuple();
  });
}

void scale(Tensor factor, OptionalTensor emissions, OptionalTensor transitions,
           OptionalTensor start, OptionalTensor end) {
  const DeviceScope scope(factor);
  with_scalar(factor.scalar_type(), [&]<class Scalar>(Scalar) {
    scale_arrays(scope.queue, arrays_to_scale<Scalar>(factor, {emissions, transitions, start, end}),
                 pointer<Scalar>(factor));
  });
}

}  // namespace

CRF_LIBRARY(library) { define_operators(library); }

CRF_CUDA_LIBRARY_IMPL(library) {
  library.impl("forward_backward", TORCH_BOX(&values_and_gradients));
  library.impl("scale_", TORCH_BOX(&scale));
}

}  // namespace crf::chain::cuda
