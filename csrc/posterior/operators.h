// The posterior's operators, on the Device of cpu/device.h or cuda/device.h, which comes first.
#pragma once

#include "chain/operators.h"
#include "posterior/expectations.h"
#include "posterior/pairs.h"
#include "posterior/samples.h"
#include "posterior/spans.h"

namespace crf::posterior {

// `transposed` is the transitions with their last two dimensions swapped, and `order` sorts the
// spans by sequence. The gradients are the arrays of Sums; edges has a leading dimension of 1, or
// for spans of 2, where the second part is transposed.
template <class Library>
void define_operators(Library& library) {
#define CRF_SPANS_SCHEMA ", Tensor tags, Tensor spans, Tensor order, Tensor transposed"
#define CRF_GRADIENTS_SCHEMA ", Tensor upstream) -> (Tensor, Tensor, Tensor)"
  library.def("sample(" CRF_CHAIN_SCHEMA ", Tensor uniforms) -> Tensor");
  library.def("entropy(" CRF_CHAIN_SCHEMA ") -> Tensor");
  library.def("pairs(" CRF_CHAIN_SCHEMA ") -> Tensor");
  library.def("spans(" CRF_CHAIN_SCHEMA CRF_SPANS_SCHEMA ") -> Tensor");
  library.def("entropy_gradients(" CRF_CHAIN_SCHEMA CRF_GRADIENTS_SCHEMA);
  library.def("pairs_gradients(" CRF_CHAIN_SCHEMA CRF_GRADIENTS_SCHEMA);
  library.def("spans_gradients(" CRF_CHAIN_SCHEMA CRF_SPANS_SCHEMA CRF_GRADIENTS_SCHEMA);
}

#define CRF_CHAIN_PARAMETERS                                                      \
  Tensor emissions, Tensor transitions, OptionalTensor start, OptionalTensor end, \
      OptionalTensor mask, OptionalTensor offsets, bool time_major
#define CRF_CHAIN_ARGUMENTS emissions, transitions, start, end, mask, offsets, time_major

using Gradients = std::tuple<Tensor, Tensor, Tensor>;

// One call's checked inputs, and the memory that its task points into.
class Call {
 public:
  const chain::Inputs inputs;
  Device device;

  explicit Call(const chain::Inputs& given) : inputs(given), device(inputs) {}

  template <class Element>
  Element* argument(const Tensor& tensor, const char* name, ScalarType dtype, const Shape& shape) {
    return keep<Element>(checked(tensor, name, dtype, shape, inputs.emissions));
  }

  template <class Element>
  Element* scratch(int64_t count) {
    return keep<Element>(empty({count, sizeof(Element)}, ScalarType::Byte, inputs.emissions));
  }

  template <class Scalar>
  Model<Scalar> model() {
    return prepared(inputs.problem<Scalar>(false));
  }

  template <class Scalar>
  Model<Scalar> reversed_model(const Tensor& transposed) {
    chain::Problem<Scalar> problem = inputs.problem<Scalar>(false);
    problem.transitions =
        argument<Scalar>(transposed, "transposed", inputs.dtype, shape_of(inputs.transitions));
    std::swap(problem.start, problem.end);
    return prepared(problem);
  }

  SpanList span_list(const Tensor& spans, const Tensor& order) {
    const int64_t count = order.numel();
    require(count == 0 || inputs.layout.sequences > 0, "spans need a sequence to lie in");
    return {argument<int64_t>(spans, "spans", ScalarType::Long, {count, 3}),
            argument<int64_t>(order, "order", ScalarType::Long, {count}), count};
  }

  // A matrix for each step, in the layout of the tokens.
  Shape pairs_shape() const {
    Shape shape = inputs.token_shape;
    if (!inputs.offsets) {
      shape[!inputs.layout.time_major] = std::max<int64_t>(inputs.layout.padded_length - 1, 0);
    }
    shape.insert(shape.end(), 2, inputs.labels);
    return shape;
  }

  Gradients gradients(int64_t directions) {
    const int64_t labels = inputs.labels, width = padded(labels);
    const int64_t matrices = inputs.transitions.dim() > 2
                                 ? inputs.transitions.numel() / (labels * labels)
                                 : device.teams_with_sums();
    return {zeros({inputs.layout.tokens, width}), zeros({directions, matrices, labels, width}),
            zeros({inputs.layout.sequences, 2, width})};
  }

 private:
  template <class Element>
  Element* keep(const Tensor& tensor) {
    return pointer<Element>(kept_.emplace_back(tensor));
  }

  Tensor zeros(const Shape& shape) const {
    const Tensor tensor = empty(shape, ScalarType::Double, inputs.emissions);
    device.clear(tensor);
    return tensor;
  }

  template <class Scalar>
  Model<Scalar> prepared(const chain::Problem<Scalar>& problem) {
    if (problem.per_position) return {problem, {}};
    // Rows that are a multiple of 256 bytes apart would share a few of a CPU's cache sets.
    const int width = padded(problem.labels);
    const int stride = team::kStep > 1 && width % 32 == 0 ? width + 8 : width;
    const int64_t size = int64_t(problem.labels) * stride;
    double* const memory = scratch<double>(2 * (size + stride));
    double* const logs = memory + 2 * stride;
    const Model<Scalar> model{problem, {memory, memory + stride, logs, logs + size, stride}};
    device.prepare(model);
    return model;
  }

  std::vector<Tensor> kept_;
};

inline Sums sums_in(const Gradients& gradients, int direction = 0) {
  const auto& [states, edges, boundaries] = gradients;
  return {pointer<double>(states), pointer<double>(edges) + direction * (edges.numel() / 2),
          pointer<double>(boundaries)};
}

inline Tensor sample(CRF_CHAIN_PARAMETERS, Tensor uniforms) {
  Call call(chain::Inputs(CRF_CHAIN_ARGUMENTS, std::nullopt));
  Shape shape = call.inputs.token_shape;
  shape.insert(shape.begin(), uniforms.dim() ? uniforms.size(0) : 0);
  const auto* given = call.argument<double>(uniforms, "uniforms", ScalarType::Double, shape);
  const Tensor tags = empty(shape, ScalarType::Long, emissions);
  if (offsets) call.device.clear(tags);  // on CUDA, nothing checks that they cover every token
  with_scalar(call.inputs.dtype, [&]<class Scalar>(Scalar) {
    call.device.run(Samples<Scalar>{call.model<Scalar>(), shape[0], given, pointer<int64_t>(tags)});
  });
  return tags;
}

inline Tensor entropy(CRF_CHAIN_PARAMETERS) {
  Call call(chain::Inputs(CRF_CHAIN_ARGUMENTS, std::nullopt));
  const Tensor values = call.inputs.allocate({call.inputs.layout.sequences});
  with_scalar(call.inputs.dtype, [&]<class Scalar>(Scalar) {
    call.device.run(Entropies<Scalar>{call.model<Scalar>(), pointer<Scalar>(values)});
  });
  return values;
}

inline Tensor pairs(CRF_CHAIN_PARAMETERS) {
  Call call(chain::Inputs(CRF_CHAIN_ARGUMENTS, std::nullopt));
  const Tensor values = call.inputs.allocate(call.pairs_shape());
  if (mask || offsets) call.device.clear(values);
  with_scalar(call.inputs.dtype, [&]<class Scalar>(Scalar) {
    call.device.run(Pairs<Scalar>{call.model<Scalar>(), pointer<Scalar>(values)});
  });
  return values;
}

inline Tensor spans(CRF_CHAIN_PARAMETERS, Tensor tags, Tensor spans, Tensor order,
                    Tensor transposed) {
  Call call(chain::Inputs(CRF_CHAIN_ARGUMENTS, tags));
  const SpanList list = call.span_list(spans, order);
  const Tensor values = call.inputs.allocate({list.count});
  with_scalar(call.inputs.dtype, [&]<class Scalar>(Scalar) {
    call.device.run(SpanValues<Scalar>{call.model<Scalar>(),
                                       call.reversed_model<Scalar>(transposed), list,
                                       pointer<Scalar>(values)});
  });
  return values;
}

inline Gradients entropy_gradients(CRF_CHAIN_PARAMETERS, Tensor upstream) {
  Call call(chain::Inputs(CRF_CHAIN_ARGUMENTS, std::nullopt));
  const Gradients gradients = call.gradients(1);
  with_scalar(call.inputs.dtype, [&]<class Scalar>(Scalar) {
    const Scalar* weights = call.argument<Scalar>(upstream, "upstream", call.inputs.dtype,
                                                  {call.inputs.layout.sequences});
    call.device.run(ExpectationGradients<Scalar, Surprisals>{
        call.model<Scalar>(), {}, weights, sums_in(gradients)});
  });
  return gradients;
}

inline Gradients pairs_gradients(CRF_CHAIN_PARAMETERS, Tensor upstream) {
  Call call(chain::Inputs(CRF_CHAIN_ARGUMENTS, std::nullopt));
  const Gradients gradients = call.gradients(1);
  with_scalar(call.inputs.dtype, [&]<class Scalar>(Scalar) {
    const Scalar* terms =
        call.argument<Scalar>(upstream, "upstream", call.inputs.dtype, call.pairs_shape());
    call.device.run(ExpectationGradients<Scalar, GivenTerms<Scalar>>{
        call.model<Scalar>(), {terms}, nullptr, sums_in(gradients)});
  });
  return gradients;
}

inline Gradients spans_gradients(CRF_CHAIN_PARAMETERS, Tensor tags, Tensor spans, Tensor order,
                                 Tensor transposed, Tensor upstream) {
  Call call(chain::Inputs(CRF_CHAIN_ARGUMENTS, tags));
  const SpanList list = call.span_list(spans, order);
  const Gradients gradients = call.gradients(2);
  with_scalar(call.inputs.dtype, [&]<class Scalar>(Scalar) {
    const Scalar* weights =
        call.argument<Scalar>(upstream, "upstream", call.inputs.dtype, {list.count});
    call.device.run(SpanGradients<Scalar>{
        call.model<Scalar>(), call.reversed_model<Scalar>(transposed), list, weights,
        call.scratch<Range>(list.count), sums_in(gradients), sums_in(gradients, 1)});
  });
  return gradients;
}

template <class Library>
void implement_operators(Library& library) {
  library.impl("sample", TORCH_BOX(&sample));
  library.impl("entropy", TORCH_BOX(&entropy));
  library.impl("pairs", TORCH_BOX(&pairs));
  library.impl("spans", TORCH_BOX(&spans));
  library.impl("entropy_gradients", TORCH_BOX(&entropy_gradients));
  library.impl("pairs_gradients", TORCH_BOX(&pairs_gradients));
  library.impl("spans_gradients", TORCH_BOX(&spans_gradients));
}

}  // namespace crf::posterior
