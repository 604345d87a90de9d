// The sparse operators on the CPU.
#include "core/threads.h"
#include "sparse/cpu/rows.h"
#include "sparse/cpu/trainer.h"
#include "sparse/operators.h"

namespace crf::sparse::cpu {
namespace {

// Calls work(begin, end) on even slices of [0, count), one for each thread that `cost` repays.
// The cost is in multiplications, and waking a thread takes about as long as kGrain of them.
template <class Work>
void in_slices(int64_t count, int64_t cost, const Work& work) {
  constexpr int64_t kGrain = 100'000;
  const int slices = std::clamp<int64_t>(cost / kGrain, 1, OnThreadPool::threads());
  OnThreadPool{}(slices, [&](int n) { work(count * n / slices, count * (n + 1) / slices); });
}

void check_offsets(const int64_t* offsets, int64_t count, int64_t total, const char* name) {
  int64_t falls = 0;
  for (int64_t n = 0; n < count; ++n) falls += offsets[n + 1] < offsets[n];
  require(offsets[0] == 0 && offsets[count] == total && falls == 0, name, " must rise from 0 to ",
          total);
}

template <class Scalar>
void check_bags(const Bags<Scalar>& bags, int64_t rows) {
  check_offsets(bags.offsets, bags.tokens, bags.entries, "token_offsets");
  const uint32_t limit = std::min<int64_t>(rows, INT32_MAX);
  uint32_t largest = 0;
  for (int64_t n = 0; n < bags.entries; ++n) {
    largest = std::max<uint32_t>(largest, bags.attributes[n]);
  }
  for (int64_t t = 0; largest >= limit && t < bags.tokens; ++t) {
    for (int64_t n = bags.offsets[t]; n < bags.offsets[t + 1]; ++n) {
      require(uint32_t(bags.attributes[n]) < limit, "attribute ", bags.attributes[n], " of token ",
              t, " is outside 0 to ", rows - 1);
    }
  }
}

Tensor bag_sum(Tensor weight, Tensor attributes, Tensor token_offsets, OptionalTensor values) {
  weight = checked_rows(weight, "weight");
  const BagInputs inputs(attributes, token_offsets, values, weight);
  return with_scalar(weight.scalar_type(), [&]<class Scalar>(Scalar) {
    const Bags<Scalar> bags = inputs.bags<Scalar>();
    const Table<Scalar> table = table_of<Scalar>(weight);
    check_bags(bags, table.rows);
    const Tensor scores = empty({bags.tokens, table.columns}, weight.scalar_type(), weight);
    Scalar* const out = pointer<Scalar>(scores);
    in_slices(bags.tokens, bags.entries * table.columns, [&](int64_t begin, int64_t end) {
      constexpr int64_t kTokens = 256;  // wide rows take several passes; keep those in cache
      for (int64_t first = begin; first < end; first += kTokens) {
        const int64_t count = std::min(kTokens, end - first);
        sum_bags(bags.slice(first, count), table, out + first * table.columns);
      }
    });
    return scores;
  });
}

// Threads share the clearing, which is most of the work for a mini-batch. One makes the sums, so
// they have one order and frequent rows stay in one cache.
Tensor bag_spread(Tensor per_token, Tensor attributes, Tensor token_offsets, OptionalTensor values,
                  int64_t rows) {
  per_token = checked_matrix(per_token, "per_token");
  const BagInputs inputs(attributes, token_offsets, values, per_token);
  const Tensor sums = spread_output(per_token, inputs, rows);
  with_scalar(per_token.scalar_type(), [&]<class Scalar>(Scalar) {
    const Bags<Scalar> bags = inputs.bags<Scalar>();
    const Table<Scalar> table = table_of<Scalar>(sums);
    check_bags(bags, rows);
    in_slices(rows, rows * table.columns, [&](int64_t begin, int64_t end) {
      std::fill(table.row(begin), table.row(end), Scalar(0));
    });
    spread_bags(
        bags, pointer<const Scalar>(per_token), table, [](int32_t) { return Scalar(1); },
        kLookahead);
  });
  return sums;
}

void update_rows(Tensor weight, Tensor rows, Tensor gradients, OptionalTensor scales, double rate,
                 double decay) {
  const UpdateInputs inputs(weight, rows, gradients, scales);
  const int64_t count = inputs.rows.numel(), *indices = pointer<int64_t>(inputs.rows);
  with_scalar(weight.scalar_type(), [&]<class Scalar>(Scalar) {
    const Table<Scalar> table = table_of<Scalar>(weight);
    const Scalar *gradient = pointer<Scalar>(inputs.gradients),
                 *scale = pointer<Scalar>(inputs.scales);
    for (int64_t n = 0; n < count; ++n) {
      require(table.has_row(indices[n]), "row ", indices[n], " is outside 0 to ", table.rows - 1);
      require(n == 0 || indices[n - 1] < indices[n], "rows must rise, without repeats");
    }
    in_slices(count, count * table.columns, [&](int64_t begin, int64_t end) {
      for (int64_t n = begin; n < end; ++n) {
        update_row<Scalar>(table.row(indices[n]), table.columns, gradient + n * table.columns,
                           (scale ? scale[n] : 1) / (1 + decay), rate / (1 + decay));
      }
    });
  });
}

template <class Scalar>
void check_corpus(const Training<Scalar>& training) {
  const Layout& corpus = training.corpus;
  check_offsets(corpus.offsets, corpus.sequences, corpus.tokens, "sequence_offsets");
  check_bags(training.bags, training.table.rows);
  for (int64_t t = 0; t < corpus.tokens; ++t) {
    const int64_t label = training.labels[t];
    if (uint64_t(label) < uint64_t(training.table.columns)) continue;
    require(label == chain::kIgnoredTag, "label ", label, " of token ", t, " is outside 0 to ",
            training.table.columns - 1);
  }
}

Tensor train_steps(Tensor table, Tensor transitions, Tensor transition_shares, Tensor attributes,
                   Tensor token_offsets, OptionalTensor values, Tensor sequence_offsets,
                   Tensor labels, Tensor plan, int64_t batch_size, Tensor schedule) {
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
  with_scalar(table.scalar_type(), [&]<class Scalar>(Scalar) {
    const Training<Scalar> training = inputs.training<Scalar>(likelihoods);
    check_corpus(training);
    Trainer<Scalar>(training).run(OnThreadPool::threads());
  });
  return likelihoods;
}

}  // namespace

CRF_LIBRARY(library) { define_operators(library); }

CRF_LIBRARY_IMPL(CPU, library) {
  library.impl("bag_sum", TORCH_BOX(&bag_sum));
  library.impl("bag_spread", TORCH_BOX(&bag_spread));
  library.impl("update_rows", TORCH_BOX(&update_rows));
  library.impl("train_steps", TORCH_BOX(&train_steps));
}

}  // namespace crf::sparse::cpu
