// The topk operator's schema and outputs, the same on every device.
#pragma once

#include "chain/operators.h"
#include "nbest/search.h"

namespace crf::nbest {

// Returns tags [k, *token shape] and scores [k, B], best first. Past a sequence's last path, they
// are kIgnoredTag and -inf. A sequence with an invalid score has k times one path, and NaN.
template <class Library>
void define_operators(Library& library) {
  library.def("topk(" CRF_CHAIN_SCHEMA ", int k) -> (Tensor, Tensor)");
}

// Not yet filled.
inline std::tuple<Tensor, Tensor> allocate_outputs(const chain::Inputs& inputs, int64_t k) {
  require(k >= 1 && k <= kMaxPaths, "k must be from 1 to ", kMaxPaths, ", got ", k);
  Shape shape = inputs.token_shape;
  shape.insert(shape.begin(), k);
  return {empty(shape, ScalarType::Long, inputs.emissions),
          inputs.allocate({k, inputs.layout.sequences})};
}

}  // namespace crf::nbest
