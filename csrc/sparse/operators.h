// The sparse operators' schemas and argument checks, the same on every device.
#pragma once

#include "chain/problem.h"
#include "core/binding.h"
#include "sparse/problem.h"

namespace crf::sparse {

inline constexpr int64_t kMaxColumns = INT32_MAX / 2;

#define CRF_BAGS_SCHEMA "Tensor attributes, Tensor token_offsets, Tensor? values"

// crf_torch/sparse/reference.py and crf_torch/training/reference.py specify these operators.
template <class Library>
void define_operators(Library& library) {
  library.def("bag_sum(Tensor weight, " CRF_BAGS_SCHEMA ") -> Tensor");
  library.def("bag_spread(Tensor per_token, " CRF_BAGS_SCHEMA ", int rows) -> Tensor");
  library.def(
      "update_rows(Tensor(a!) weight, Tensor rows, Tensor gradients, Tensor? scales, float rate,"
      " float decay) -> ()");
  library.def(
      "train_steps(Tensor(a!) table, Tensor(b!) transitions, Tensor "
      "transition_shares, " CRF_BAGS_SCHEMA
      ", Tensor sequence_offsets, Tensor labels, Tensor plan, int batch_size, Tensor schedule)"
      " -> Tensor");
}

inline Tensor checked_matrix(const Tensor& matrix, const char* name) {
  require(matrix.dim() == 2 && matrix.size(1) >= 1 && matrix.size(1) <= kMaxColumns, name,
          " must be a matrix with at least one column, got shape ", shape_of(matrix));
  return crf::contiguous(matrix);
}

// Like checked_matrix, but rows may have gaps between them, as a model's do while it trains.
inline Tensor checked_rows(const Tensor& matrix, const char* name) {
  const bool has_gaps = matrix.dim() == 2 && matrix.size(1) >= 1 && matrix.size(1) <= kMaxColumns &&
                        matrix.stride(1) == 1 && matrix.stride(0) > matrix.size(1);
  return has_gaps ? matrix : checked_matrix(matrix, name);
}

inline Tensor checked_offsets(const Tensor& offsets, const char* name, const Tensor& beside) {
  require(offsets.numel() >= 1, name, " must not be empty");
  return checked(offsets, name, ScalarType::Long, {offsets.numel()}, beside);
}

inline void require_in_place(const Tensor& tensor, const char* name) {
  require(tensor.is_contiguous(), name, " is changed in place, so it must be contiguous");
}

template <class Scalar>
Table<Scalar> table_of(const Tensor& matrix) {
  const int64_t stride = matrix.is_contiguous() ? matrix.size(1) : matrix.stride(0);
  return {pointer<Scalar>(matrix), matrix.size(0), stride, int(matrix.size(1))};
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
    require_in_place(weight, "weight");
    const int64_t count = given_rows.numel(), columns = checked_matrix(weight, "weight").size(1);
    const ScalarType dtype = weight.scalar_type();
    rows = checked(given_rows, "rows", ScalarType::Long, {count}, weight);
    gradients = checked(given_gradients, "gradients", dtype, {count, columns}, weight);
    scales = checked(given_scales, "scales", dtype, {count}, weight);
  }
};

struct TrainingInputs {
  Tensor table, transitions, transition_shares;
  BagInputs bags;
  Tensor sequence_offsets, labels, plan;
  int64_t batch_size;
  Tensor schedule;

  void check() {
    require_in_place(table, "table");
    require_in_place(transitions, "transitions");
    const int64_t stride = checked_matrix(table, "table").size(1);
    const int64_t columns = checked_matrix(transitions, "transitions").size(1);
    require(columns <= chain::kMaxLabels, "the limit is ", chain::kMaxLabels, " labels, got ",
            columns);
    require(stride > columns && table.size(0) >= 1 && table.size(0) <= INT32_MAX,
            "table must have more than ", columns, " columns, and from 1 to ", INT32_MAX,
            " rows, got shape ", shape_of(table));
    const ScalarType dtype = table.scalar_type();
    checked(transitions, "transitions", dtype, {columns, columns}, table);
    transition_shares =
        checked(transition_shares, "transition_shares", dtype, {columns, columns}, table);
    sequence_offsets = checked_offsets(sequence_offsets, "sequence_offsets", table);
    labels = checked(labels, "labels", ScalarType::Long, {bags.tokens()}, table);

    require(batch_size >= 1, "batch_size must be at least 1, got ", batch_size);
    require(plan.is_cpu() && schedule.is_cpu(), "plan and schedule must be on the CPU");
    const int64_t count = checked_matrix(plan, "plan").size(1) - 1;
    batch_size = std::clamp<int64_t>(count, 1, batch_size);
    plan = checked(plan, "plan", ScalarType::Long, {3, count + 1}, plan);
    schedule = checked(schedule, "schedule", ScalarType::Double, {ceil_div(count, batch_size), 2},
                       schedule);
    const int64_t* order = pointer<int64_t>(plan);
    for (int64_t n = 0; n < count; ++n) {
      require(order[n] >= 0 && order[n] < sequence_offsets.numel() - 1, "plan names sequence ",
              order[n], ", and there are ", sequence_offsets.numel() - 1);
    }
    for (const int64_t* before : {order + count + 1, order + 2 * (count + 1)}) {
      require(before[0] == 0 && std::is_sorted(before, before + count + 1),
              "plan's counts of tokens and entries must rise from 0");
    }
  }

  int64_t count() const { return plan.size(1) - 1; }

  template <class Scalar>
  Training<Scalar> training(const Tensor& likelihoods) const {
    Training<Scalar> training{
        .table = {pointer<Scalar>(table), table.size(0), table.size(1), int(transitions.size(0))},
        .transitions = pointer<Scalar>(transitions),
        .transition_shares = pointer<Scalar>(transition_shares),
        .bags = bags.bags<Scalar>(),
        .corpus = Layout::packed(sequence_offsets.numel() - 1, bags.tokens(),
                                 pointer<int64_t>(sequence_offsets)),
        .labels = pointer<int64_t>(labels),
        .likelihoods = pointer<Scalar>(likelihoods),
        .count = count(),
        .batch_size = batch_size,
        .schedule = pointer<double>(schedule)};
    training.use_plan(pointer<int64_t>(plan));
    return training;
  }
};

}  // namespace crf::sparse
