// The chain's viterbi operator on CUDA.
#include "chain/cuda/viterbi.h"
#include "chain/operators.h"
#include "core/cuda/binding.h"

namespace crf::chain::cuda {
namespace {

std::tuple<Tensor, Tensor> best_paths(Tensor emissions, Tensor transitions, OptionalTensor start,
                                      OptionalTensor end, OptionalTensor mask,
                                      OptionalTensor offsets, bool time_major) {
  const DeviceScope scope(emissions);
  const Inputs inputs(emissions, transitions, start, end, mask, offsets, time_major, std::nullopt);
  const Tensor tags = empty(inputs.token_shape, ScalarType::Long, emissions);
  const Tensor scores = inputs.allocate({inputs.layout.sequences});
  with_scalar(inputs.dtype, [&]<class Scalar>(Scalar) {
    const auto problem = inputs.problem<Scalar>(true);
    Arena sizing;
    Viterbi<Scalar>(scope.queue, problem, sizing);
    const Tensor scratch = empty({int64_t(sizing.bytes())}, ScalarType::Byte, emissions);
    Arena arena(scratch.data_ptr());
    Viterbi<Scalar>(scope.queue, problem, arena)
        .run(pointer<int64_t>(tags), pointer<Scalar>(scores));
  });
  return {tags, scores};
}

}  // namespace

CRF_CUDA_LIBRARY_IMPL(library) { library.impl("viterbi", TORCH_BOX(&best_paths)); }

}  // namespace crf::chain::cuda
