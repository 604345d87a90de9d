// The operators of the topic models. Each runs on its caller's thread, without the GIL.
#include "core/binding.h"
#include "core/offsets.h"
#include "topics/cpu/fixed.h"
#include "topics/cpu/franchise.h"

namespace crf::topics {
namespace {

// Rows 0 to V - 1 count words, row V tokens and row V + 1 tables.
constexpr int64_t kTotalRows = 2;
constexpr int kMaxTopics = 8192;

template <class Element>
std::span<Element> vector_of(const Tensor& tensor, const char* name, ScalarType dtype) {
  require(tensor.is_cpu() && tensor.is_contiguous() && tensor.dim() == 1 &&
              tensor.scalar_type() == dtype,
          name, " must be a contiguous CPU vector of ", dtype);
  return {pointer<Element>(tensor), size_t(tensor.numel())};
}

Counts counts_of(const Tensor& counts) {
  const Shape shape = shape_of(counts);
  require(counts.is_cpu() && counts.is_contiguous() && counts.scalar_type() == ScalarType::Int &&
              shape.size() == 2 && shape[0] > kTotalRows && shape[1] > 0 &&
              shape[1] % kSlotMultiple == 0,
          "counts must be contiguous int32 [words + 2, a multiple of ", kSlotMultiple, "]");
  int32_t *const data = pointer<int32_t>(counts), *const totals = data + (shape[0] - 2) * shape[1];
  return {data, totals, totals + shape[1], shape[0] - kTotalRows, int(shape[1])};
}

Tensor copy_with_slots(const Tensor& counts, int64_t slots) {
  const Counts old = counts_of(counts);
  const Tensor copy = empty({old.vocabulary + kTotalRows, slots}, ScalarType::Int, counts);
  int32_t* to = pointer<int32_t>(copy);
  for (int64_t row = 0; row < old.vocabulary + kTotalRows; ++row, to += slots) {
    std::fill(std::copy_n(old.of_words + row * old.slots, old.slots, to), to + slots, 0);
  }
  return copy;
}

void require_within(std::span<const int32_t> numbers, int64_t least, int64_t end,
                    const char* name) {
  int32_t low = 0, high = -1;
  for (const int32_t number : numbers) low = std::min(low, number), high = std::max(high, number);
  require(least <= low && high < end, name, " must be from ", least, " to ", end - 1);
}

// Calls visit(first token, size) for each document, once its words are known to be in range.
template <class Visit>
void each_document(std::span<const int32_t> words, const Tensor& offsets, const Counts& counts,
                   const Visit& visit) {
  const auto bounds = vector_of<const int64_t>(offsets, "offsets", ScalarType::Long);
  require(!bounds.empty(), "offsets must start with 0");
  check_offsets(bounds.data(), bounds.size() - 1, words.size(), "offsets");
  require_within(words, 0, counts.vocabulary, "words");
  const simd::FlushDenormals flush;
  for (size_t d = 0; d + 1 < bounds.size(); ++d) visit(bounds[d], bounds[d + 1] - bounds[d]);
}

std::span<int32_t> seats_of(const Tensor& seats, const char* name, size_t tokens, int64_t end) {
  const auto numbers = vector_of<int32_t>(seats, name, ScalarType::Int);
  require(numbers.size() == tokens, name, " must have a number for each token");
  require_within(numbers, kUnseated, end, name);
  return numbers;
}

void require_in_order(std::span<const int32_t> tables, std::span<const int32_t> topics) {
  int32_t largest = kUnseated, faults = 0;
  for (size_t i = 0; i < tables.size(); ++i) {
    faults |= (tables[i] - 1 > largest) | ((tables[i] ^ topics[i]) < 0);
    largest = std::max(largest, tables[i]);
  }
  require(!faults, "a document's tables must be numbered in order, and each have a topic");
}

const float* prior_of(const Tensor& prior, const Counts& counts) {
  const auto weights = vector_of<const float>(prior, "prior", ScalarType::Float);
  require(std::ssize(weights) == counts.slots, "prior must have a weight for each slot");
  return weights.data();
}

// The counts after the sweep, with more slots if it needed them.
Tensor sweep_franchise(Tensor words, Tensor offsets, Tensor tables, Tensor topics, Tensor counts,
                       Tensor frequencies, Tensor pinned, double alpha, double gamma, double beta,
                       int64_t seed) {
  Tensor own = copy_with_slots(counts, counts_of(counts).slots);
  const auto tokens = vector_of<const int32_t>(words, "words", ScalarType::Int);
  const auto seats = seats_of(tables, "tables", tokens.size(), INT32_MAX);
  const auto dishes = seats_of(topics, "topics", tokens.size(), counts_of(own).slots);
  const auto widen = [&] {
    const int slots = counts_of(own).slots;
    require(slots <= kMaxTopics, "the sampler has made over 8,192 topics, which is the limit; ",
            "raise beta, or lower gamma and alpha");
    return counts_of(own = copy_with_slots(own, slots + (slots / 128 + 1) * kSlotMultiple));
  };
  const auto totals = vector_of<const float>(frequencies, "frequencies", ScalarType::Float);
  require(std::ssize(totals) == counts_of(own).vocabulary, "every word must have a frequency");
  Menu menu(counts_of(own), vector_of<const bool>(pinned, "pinned", ScalarType::Bool), gamma,
            widen);
  Franchise franchise(menu, totals.data(), {alpha, gamma, beta}, seed);
  each_document(tokens, offsets, counts_of(counts), [&](int64_t first, int64_t size) {
    require_in_order(seats.subspan(first, size), dishes.subspan(first, size));
    franchise.sweep(tokens.subspan(first, size), seats.subspan(first, size),
                    dishes.subspan(first, size));
  });
  return own;
}

Tensor sweep_fixed(Tensor words, Tensor offsets, Tensor topics, Tensor counts, Tensor prior,
                   double beta, int64_t seed) {
  const Tensor copy = copy_with_slots(counts, counts_of(counts).slots);
  const Counts own = counts_of(copy);
  const auto tokens = vector_of<const int32_t>(words, "words", ScalarType::Int);
  const auto dishes = seats_of(topics, "topics", tokens.size(), own.slots);
  FixedTopics sampler(own, prior_of(prior, own), beta);
  Random random(seed);
  each_document(tokens, offsets, own, [&](int64_t first, int64_t size) {
    sampler.sweep<true>(tokens.subspan(first, size), dishes.subspan(first, size), random);
  });
  return copy;
}

// float64 [documents, slots]: the mean number of tokens in each topic, over the last `kept` sweeps.
Tensor fold_in(Tensor words, Tensor offsets, Tensor counts, Tensor prior, double beta,
               int64_t sweeps, int64_t kept, int64_t seed) {
  require(1 <= kept && kept <= sweeps && sweeps <= INT32_MAX, "kept must be from 1 to sweeps");
  const Counts known = counts_of(counts);
  const auto tokens = vector_of<const int32_t>(words, "words", ScalarType::Int);
  const Tensor means =
      empty({std::max<int64_t>(offsets.numel() - 1, 0), known.slots}, ScalarType::Double, counts);
  double* row = pointer<double>(means);
  std::fill_n(row, means.numel(), 0.0);
  FixedTopics sampler(known, prior_of(prior, known), beta);
  each_document(tokens, offsets, known, [&](int64_t first, int64_t size) {
    sampler.fold_in(tokens.subspan(first, size), int(sweeps), int(kept), seed, row);
    row += known.slots;
  });
  return means;
}

}  // namespace

CRF_LIBRARY(m) {
  m.def(
      "sweep_franchise(Tensor words, Tensor offsets, Tensor(a!) tables, Tensor(b!) topics, "
      "Tensor counts, Tensor frequencies, Tensor pinned, float alpha, float gamma, float beta, "
      "int seed) -> Tensor");
  m.def(
      "sweep_fixed(Tensor words, Tensor offsets, Tensor(a!) topics, Tensor counts, Tensor prior, "
      "float beta, int seed) -> Tensor");
  m.def(
      "fold_in(Tensor words, Tensor offsets, Tensor counts, Tensor prior, float beta, int sweeps, "
      "int kept, int seed) -> Tensor");
}

CRF_LIBRARY_IMPL(CPU, m) {
  m.impl("sweep_franchise", TORCH_BOX(&sweep_franchise));
  m.impl("sweep_fixed", TORCH_BOX(&sweep_fixed));
  m.impl("fold_in", TORCH_BOX(&fold_in));
}

}  // namespace crf::topics
