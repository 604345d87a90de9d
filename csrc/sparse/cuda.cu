// The sparse operators on CUDA. None waits for the device, so none can raise on a bad index: it
// gives NaN scores, and is skipped in updates.
#include <array>

#include "core/cuda/binding.h"
#include "sparse/cuda/trainer.h"
#include "sparse/operators.h"

namespace crf::sparse::cuda {
namespace {

struct Sorted {
  Tensor keys, indices;
};

// PyTorch's radix sort. It is stable, which fixes the order of each segment's sum.
Sorted sorted(const Tensor& keys) {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  std::array<StableIValue, 4> stack{from(keys), from(std::optional<bool>(true)), from(int64_t(0)),
                                    from(false)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("aten::sort", "stable", stack.data(), TORCH_ABI_VERSION));
  return {to<Tensor>(stack[0]), to<Tensor>(stack[1])};
}

Tensor bag_sum(Tensor weight, Tensor attributes, Tensor token_offsets, OptionalTensor values) {
  const DeviceScope scope(weight);
  weight = checked_rows(weight, "weight");
  const BagInputs inputs(attributes, token_offsets, values, weight);
  return with_scalar(weight.scalar_type(), [&]<class Scalar>(Scalar) {
    const Tensor scores = empty({inputs.tokens(), weight.size(1)}, weight.scalar_type(), weight);
    sum_bags(scope.queue, inputs.bags<Scalar>(), table_of<Scalar>(weight),
             table_of<Scalar>(scores));
    return scores;
  });
}

template <class Scalar>
void spread_bags(const Queue& queue, const Tensor& per_token, const BagInputs& inputs,
                 const Tensor& sums) {
  const Bags<Scalar> bags = inputs.bags<Scalar>();
  const Sorted order = sorted(inputs.attributes);
  const Tensor tokens = empty({bags.entries}, ScalarType::Int, sums);
  Spread<Scalar> spread{.count = bags.entries,
                        .keys = pointer<int32_t>(order.keys),
                        .entries = pointer<int64_t>(order.indices),
                        .tokens = pointer<int32_t>(tokens),
                        .values = bags.values,
                        .per_token = table_of<Scalar>(per_token),
                        .table = table_of<Scalar>(sums)};
  const Tensor carries = empty({spread.tiles(), sums.size(1)}, sums.scalar_type(), sums);
  spread.carries = pointer<Scalar>(carries);
  fill_zero(queue, spread.table.data, sums.numel() * sizeof(Scalar));
  launch(queue, grid_of_threads(bags.entries), find_tokens_kernel<Scalar>, bags,
         pointer<int32_t>(tokens));
  launch(queue, grid_of_tiles(spread), sum_tiles_kernel<Scalar>, spread);
  launch(queue, grid_of_tiles(spread), add_carries_kernel<Scalar>, spread);
}

Tensor bag_spread(Tensor per_token, Tensor attributes, Tensor token_offsets, OptionalTensor values,
                  int64_t rows) {
  const DeviceScope scope(per_token);
  per_token = checked_matrix(per_token, "per_token");
  const BagInputs inputs(attributes, token_offsets, values, per_token);
  require(std::max(inputs.tokens(), attributes.numel()) <= INT32_MAX, "a batch can hold ",
          INT32_MAX, " tokens and as many entries");
  const Tensor sums = spread_output(per_token, inputs, rows);
  with_scalar(per_token.scalar_type(), [&]<class Scalar>(Scalar) {
    spread_bags<Scalar>(scope.queue, per_token, inputs, sums);
  });
  return sums;
}

void update_rows(Tensor weight, Tensor rows, Tensor gradients, OptionalTensor scales, double rate,
                 double decay) {
  const DeviceScope scope(weight);
  const UpdateInputs inputs(weight, rows, gradients, scales);
  with_scalar(weight.scalar_type(), [&]<class Scalar>(Scalar) {
    launch(scope.queue, grid_of_threads(inputs.gradients.numel()), update_rows_kernel<Scalar>,
           table_of<Scalar>(weight), pointer<const int64_t>(inputs.rows),
           table_of<Scalar>(inputs.gradients), pointer<const Scalar>(inputs.scales),
           Scalar(1 / (1 + decay)), Scalar(rate / (1 + decay)));
  });
}

// `plan` is on the device. PyTorch's allocator reuses memory in stream order, so the tensors here
// may be freed while their kernels are still queued.
template <class Scalar>
void train_stretch(const Queue& queue, const Training<Scalar>& training, const Stretch& stretch,
                   const Tensor& plan, ScalarType dtype) {
  require(std::max(stretch.tokens, stretch.entries) <= INT32_MAX, "a mini-batch can hold ",
          INT32_MAX, " tokens and as many entries");
  const auto longs = [&](int64_t count) { return empty({count}, ScalarType::Long, plan); };
  const auto ints = [&] { return empty({stretch.entries}, ScalarType::Int, plan); };
  const Tensor sequence_offsets = longs(stretch.sequences + stretch.steps());
  const Tensor token_offsets = longs(stretch.tokens + 1), labels = longs(stretch.tokens);
  const Tensor attributes = ints(), tokens = ints(), keys = ints();
  OptionalTensor values;
  if (training.bags.values) values = empty({stretch.entries}, dtype, plan);
  const Shuffled<Scalar> shuffled{pointer<int64_t>(sequence_offsets),
                                  pointer<int64_t>(token_offsets),
                                  pointer<int64_t>(labels),
                                  pointer<int32_t>(attributes),
                                  pointer<Scalar>(values),
                                  pointer<int32_t>(tokens),
                                  pointer<int32_t>(keys)};
  Training<Scalar> on_device = training;
  on_device.use_plan(pointer<int64_t>(plan));
  launch(queue, {stretch.sequences, kThreads}, shuffle_kernel<Scalar>, on_device, stretch,
         shuffled);
  const Sorted order = sorted(keys);

  const int32_t* sorted_keys = pointer<int32_t>(order.keys);
  const int64_t* sorted_entries = pointer<int64_t>(order.indices);
  const auto lay_out = [&](int64_t step, Arena& arena) {
    return Step<Scalar>(queue, training, stretch, shuffled, sorted_keys, sorted_entries, step,
                        arena);
  };
  size_t bytes = 0;
  for (int64_t step = stretch.first_step; step < stretch.end_step; ++step) {
    Arena counter;
    lay_out(step, counter);
    bytes = std::max(bytes, counter.bytes());
  }
  const Tensor scratch = empty({int64_t(bytes)}, ScalarType::Byte, plan);
  void* const memory = scratch.data_ptr();
  for (int64_t step = stretch.first_step; step < stretch.end_step; ++step) {
    Arena arena(memory);
    lay_out(step, arena).run();
  }
}

Tensor train_steps(Tensor table, Tensor transitions, Tensor transition_shares, Tensor attributes,
                   Tensor token_offsets, OptionalTensor values, Tensor sequence_offsets,
                   Tensor labels, Tensor plan, int64_t batch_size, Tensor schedule) {
  const DeviceScope scope(table);
  TrainingInputs inputs{table,
                        transitions,
                        transition_shares,
                        BagInputs(attributes, token_offsets, values, table),
                        sequence_offsets,
                        labels,
                        plan,
                        batch_size,
                        schedule};
  inputs.check();
  const Tensor likelihoods = empty({inputs.count()}, table.scalar_type(), table);
  Tensor device_plan = empty(shape_of(inputs.plan), ScalarType::Long, table);
  torch::stable::copy_(device_plan, inputs.plan, /*non_blocking=*/true);
  with_scalar(table.scalar_type(), [&]<class Scalar>(Scalar) {
    const Training<Scalar> training = inputs.training<Scalar>(likelihoods);
    for (int64_t step = 0; step < training.steps();) {
      const Stretch stretch = longest_stretch(training, step);
      train_stretch(scope.queue, training, stretch, device_plan, table.scalar_type());
      step = stretch.end_step;
    }
  });
  return likelihoods;
}

}  // namespace

CRF_LIBRARY(library) { define_operators(library); }

CRF_CUDA_LIBRARY_IMPL(library) {
  library.impl("bag_sum", TORCH_BOX(&bag_sum));
  library.impl("bag_spread", TORCH_BOX(&bag_spread));
  library.impl("update_rows", TORCH_BOX(&update_rows));
  library.impl("train_steps", TORCH_BOX(&train_steps));
}

}  // namespace crf::sparse::cuda
