// The sparse operators' schemas and argument checks, the same on every device.
#pragma once

#include "core/binding.h"
#include "sparse/problem.h"

namespace crf::sparse {

inline constexpr int64_t kMaxColumns = INT32_MAX / 2;
inline constexpr int64_t kMaxLabels = 32767;  // so that a pattern's columns stay under that

#define CRF_BAGS_SCHEMA "Tensor attributes, Tensor token_offsets, Tensor? values"
#define CRF_PATTERN_SCHEMA "Tensor offsets, Tensor columns, int labels"

// crf_torch/sparse/reference.py specifies these operators.
template <class Library>
void define_operators(Library& library) {
  library.def("bag_sum(Tensor weight, " CRF_BAGS_SCHEMA ") -> Tensor");
  library.def("bag_spread(Tensor per_token, " CRF_BAGS_SCHEMA ", int rows) -> Tensor");
  library.def(
      "update_rows(Tensor(a!) weight, Tensor rows, Tensor gradients, Tensor? scales, float rate,"
      " float decay) -> ()");
  library.def("pattern_sum(Tensor weight, Tensor? transitions, " CRF_BAGS_SCHEMA
              ", " CRF_PATTERN_SCHEMA ") -> (Tensor, Tensor)");
  library.def("pattern_spread(Tensor states, Tensor? pairs, " CRF_BAGS_SCHEMA
              ", " CRF_PATTERN_SCHEMA ") -> Tensor");
}

inline Tensor checked_matrix(const Tensor& matrix, const char* name) {
  require(matrix.dim() == 2 && matrix.size(1) >= 1 && matrix.size(1) <= kMaxColumns, name,
          " must be a matrix with at least one column, got shape ", shape_of(matrix));
  return crf::contiguous(matrix);
}

inline int checked_labels(int64_t labels) {
  require(labels >= 1 && labels <= kMaxLabels, "labels must be from 1 to ", kMaxLabels, ", got ",
          labels);
  return int(labels);
}

inline Tensor checked_offsets(const Tensor& offsets, const char* name, const Tensor& beside) {
  require(offsets.numel() >= 1, name, " must not be empty");
  return checked(offsets, name, ScalarType::Long, {offsets.numel()}, beside);
}

template <class Scalar>
Table<Scalar> table_of(const Tensor& matrix) {
  return {pointer<Scalar>(matrix), matrix.size(0), matrix.size(1), int(matrix.size(1))};
}

// Checked, contiguous bags, whose values have the dtype and device of `scores`.
struct BagInputs {
  Tensor attributes, offsets;
  OptionalTensor values;

  BagInputs(const Tensor& ids, const Tensor& token_offsets, const OptionalTensor& given_values,
            const Tensor& scores)
      : attributes(checked(ids, "attributes", ScalarType::Int, {ids.numel()}, scores)),
        offsets(checked_offsets(token_offsets, "token_offsets", scores)),
        values(checked(given_values, "values", scores.scalar_type(), {ids.numel()}, scores)) {}

  int64_t tokens() const { return offsets.numel() - 1; }

  template <class Scalar>
  Bags<Scalar> bags() const {
    return {tokens(), attributes.numel(), pointer<int64_t>(offsets), pointer<int32_t>(attributes),
            pointer<Scalar>(values)};
  }
};

// The output of bag_spread, not yet filled.
inline Tensor spread_output(const Tensor& per_token, const BagInputs& inputs, int64_t rows) {
  require(per_token.size(0) == inputs.tokens(), "per_token must have ", inputs.tokens(),
          " rows, got ", per_token.size(0));
  require(rows >= 0 && rows <= INT32_MAX, "rows must be from 0 to ", INT32_MAX, ", got ", rows);
  return empty({rows, per_token.size(1)}, per_token.scalar_type(), per_token);
}

struct UpdateInputs {
  Tensor rows, gradients;
  OptionalTensor scales;

  UpdateInputs(const Tensor& weight, const Tensor& given_rows, const Tensor& given_gradients,
               const OptionalTensor& given_scales) {
    require(weight.is_contiguous(), "weight is changed in place, so it must be contiguous");
    const int64_t count = given_rows.numel(), columns = checked_matrix(weight, "weight").size(1);
    const ScalarType dtype = weight.scalar_type();
    rows = checked(given_rows, "rows", ScalarType::Long, {count}, weight);
    gradients = checked(given_gradients, "gradients", dtype, {count, columns}, weight);
    scales = checked(given_scales, "scales", dtype, {count}, weight);
  }
};

// A pattern with checked shapes, on the device of `beside`.
struct PatternInputs {
  Tensor offsets, columns;
  int64_t labels;
  bool has_pairs;

  PatternInputs(const Tensor& given_offsets, const Tensor& given_columns, int64_t labels,
                bool has_pairs, const Tensor& beside)
      : offsets(checked_offsets(given_offsets, "offsets", beside)),
        columns(
            checked(given_columns, "columns", ScalarType::Int, {given_columns.numel()}, beside)),
        labels(checked_labels(labels)),
        has_pairs(has_pairs) {}

  int width() const { return int(labels + has_pairs * labels * labels); }

  Pattern pattern() const {
    return {offsets.numel() - 1, columns.numel(), pointer<int64_t>(offsets),
            pointer<int32_t>(columns)};
  }

  template <class Scalar>
  Scores<Scalar> scores(const Tensor& states, const OptionalTensor& pairs) const {
    return {pointer<Scalar>(states), pointer<Scalar>(pairs), int(labels), width()};
  }
};

// The checked inputs of pattern_sum, and its outputs, not yet filled.
struct PatternSum {
  Tensor weight;
  OptionalTensor transitions;
  Tensor states, pairs;

  PatternSum(const Tensor& given_weight, const OptionalTensor& given_transitions, int64_t tokens,
             const PatternInputs& pattern) {
    const ScalarType dtype = given_weight.scalar_type();
    const int64_t labels = pattern.labels;
    weight = checked(given_weight, "weight", dtype, {pattern.columns.numel()}, given_weight);
    transitions = checked(given_transitions, "transitions", dtype, {labels, labels}, weight);
    states = empty({tokens, labels}, dtype, weight);
    pairs = empty({transitions ? tokens : 0, labels, labels}, dtype, weight);
  }
};

// The same for pattern_spread.
struct PatternSpread {
  Tensor states;
  OptionalTensor pairs;
  Tensor sums;

  PatternSpread(const Tensor& given_states, const OptionalTensor& given_pairs, int64_t tokens,
                const PatternInputs& pattern) {
    const ScalarType dtype = given_states.scalar_type();
    const int64_t labels = pattern.labels;
    states = checked(given_states, "states", dtype, {tokens, labels}, given_states);
    pairs = checked(given_pairs, "pairs", dtype, {tokens, labels, labels}, states);
    sums = empty({pattern.columns.numel()}, dtype, states);
  }
};

}  // namespace crf::sparse
