// The topk operator on CUDA.
#include "core/cuda/binding.h"
#include "nbest/cuda/topk.h"
#include "nbest/operators.h"

namespace crf::nbest::cuda {
namespace {

std::tuple<Tensor, Tensor> best_paths(Tensor emissions, Tensor transitions, OptionalTensor start,
                                      OptionalTensor end, OptionalTensor mask,
                                      OptionalTensor offsets, bool time_major, int64_t k) {
  const DeviceScope scope(emissions);
  const chain::Inputs inputs(emissions, transitions, start, end, mask, offsets, time_major, {});
  return with_scalar(inputs.dtype, [&]<class Scalar>(Scalar) {
    const auto problem = inputs.problem<Scalar>(true);
    const auto [tags, scores] = allocate_outputs(inputs, k);
    Arena sizing;
    TopK<Scalar>(scope.queue, problem, int(k), sizing);
    const Tensor scratch = empty({int64_t(sizing.bytes())}, ScalarType::Byte, emissions);
    Arena arena(scratch.data_ptr());
    TopK<Scalar>(scope.queue, problem, int(k), arena)
        .run(pointer<int64_t>(tags), pointer<Scalar>(scores));
    return std::tuple(tags, scores);
  });
}

}  // namespace

CRF_LIBRARY(library) { define_operators(library); }

CRF_CUDA_LIBRARY_IMPL(library) { library.impl("topk", TORCH_BOX(&best_paths)); }

}  // namespace crf::nbest::cuda
