// The topk operator on the CPU.
#include "chain/checks.h"
#include "core/threads.h"
#include "nbest/cpu/topk.h"
#include "nbest/operators.h"

namespace crf::nbest::cpu {
namespace {

std::tuple<Tensor, Tensor> best_paths(Tensor emissions, Tensor transitions, OptionalTensor start,
                                      OptionalTensor end, OptionalTensor mask,
                                      OptionalTensor offsets, bool time_major, int64_t k) {
  const chain::Inputs inputs(emissions, transitions, start, end, mask, offsets, time_major, {});
  return with_scalar(inputs.dtype, [&]<class Scalar>(Scalar) {
    const auto problem = inputs.problem<Scalar>(false);
    chain::check_contents(problem);
    const auto [tags, scores] = allocate_outputs(inputs, k);
    topk(problem, int(k), pointer<int64_t>(tags), pointer<Scalar>(scores), OnThreadPool::threads(),
         OnThreadPool{});
    return std::tuple(tags, scores);
  });
}

}  // namespace

CRF_LIBRARY(library) { define_operators(library); }

CRF_LIBRARY_IMPL(CPU, library) { library.impl("topk", TORCH_BOX(&best_paths)); }

}  // namespace crf::nbest::cpu
