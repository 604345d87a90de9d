// Vectors as wide as the instruction set of the build, on GCC's and Clang's vector extensions.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define CRF_INLINE inline __attribute__((always_inline))
#define CRF_INLINE_LAMBDA __attribute__((always_inline))

namespace crf::simd {

#if defined(__AVX512F__)
inline constexpr int kBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kBytes = 32;
#else
inline constexpr int kBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

template <class Element, int Bytes>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(Bytes)));
  typedef Element Unaligned __attribute__((vector_size(Bytes), aligned(sizeof(Element))));
};

template <class Scalar>
using Vector = typename VectorOf<Scalar, kBytes>::Type;
template <class Scalar>
inline constexpr int kLanes = kBytes / sizeof(Scalar);
template <class V>
using ElementOf = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
template <class Scalar>
using Bits = std::conditional_t<sizeof(Scalar) == 4, uint32_t, uint64_t>;

template <class Scalar>
CRF_INLINE Vector<Scalar> broadcast(Scalar value) {
  return value - Vector<Scalar>{};
}

template <class Scalar>
CRF_INLINE Vector<Scalar> load(const Scalar* from) {
  return *reinterpret_cast<const typename VectorOf<Scalar, kBytes>::Unaligned*>(from);
}

template <class Scalar>
CRF_INLINE void store(Scalar* to, Vector<Scalar> value) {
  *reinterpret_cast<typename VectorOf<Scalar, kBytes>::Unaligned*>(to) = value;
}

// AddressSanitizer cannot see masked loads and stores, so it gets the plain ones.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
#define CRF_MASKED_AVX512
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
#define CRF_MASKED_AVX2
template <class Scalar>
CRF_INLINE __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count * int(sizeof(Scalar) / 4)),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// Reads min(count, lanes) elements, count >= 0; the other lanes hold `fill`.
template <class Scalar>
CRF_INLINE Vector<Scalar> load_first(const Scalar* from, int count, Scalar fill = 0) {
  if (count >= kLanes<Scalar>) return load(from);
  Vector<Scalar> value = broadcast(fill);
#if defined(CRF_MASKED_AVX512)
  if constexpr (sizeof(Scalar) == 4) return _mm512_mask_loadu_ps(value, (1u << count) - 1, from);
  if constexpr (sizeof(Scalar) == 8) return _mm512_mask_loadu_pd(value, (1u << count) - 1, from);
#elif defined(CRF_MASKED_AVX2)
  const __m256i mask = first_lanes<Scalar>(count);
  if constexpr (sizeof(Scalar) == 4) {
    return _mm256_blendv_ps(value, _mm256_maskload_ps(from, mask), _mm256_castsi256_ps(mask));
  } else {
    return _mm256_blendv_pd(value, _mm256_maskload_pd(from, mask), _mm256_castsi256_pd(mask));
  }
#else
  for (int lane = 0; lane < kLanes<Scalar>; ++lane) {
    if (lane < count) value[lane] = from[lane];
  }
  return value;
#endif
}

// Writes min(count, lanes) elements, count >= 0.
template <class Scalar>
CRF_INLINE void store_first(Scalar* to, int count, Vector<Scalar> value) {
  if (count >= kLanes<Scalar>) return store(to, value);
#if defined(CRF_MASKED_AVX512)
  if constexpr (sizeof(Scalar) == 4) _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
  if constexpr (sizeof(Scalar) == 8) _mm512_mask_storeu_pd(to, (1u << count) - 1, value);
#else
  for (int lane = 0; lane < kLanes<Scalar>; ++lane) {
    if (lane < count) to[lane] = value[lane];
  }
#endif
}

// to[lane] += value[lane], in double.
template <class V>
CRF_INLINE void add_widened(double* to, V value) {
  using Wide = VectorOf<double, kLanes<ElementOf<V>> * sizeof(double)>;
  *reinterpret_cast<typename Wide::Unaligned*>(to) +=
      __builtin_convertvector(value, typename Wide::Type);
}

// With a NaN in either argument, max and min return the second.
template <class V>
CRF_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
CRF_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

// Lane i gets lane Source(i) of a and b laid end to end.
template <auto Source, class V>
CRF_INLINE V permute(V a, V b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) CRF_INLINE_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Source(Lane)...);
#else
    return __builtin_shuffle(a, b, Vector<Bits<ElementOf<V>>>{Source(Lane)...});
#endif
  }(std::make_integer_sequence<int, kLanes<ElementOf<V>>>{});
}

// The same, for lanes that are known only at run time.
template <class V>
CRF_INLINE V pick(V a, V b, Vector<Bits<ElementOf<V>>> lanes) {
#ifdef __clang__
  constexpr unsigned kCount = kLanes<ElementOf<V>>;
  V picked;
  for (unsigned n = 0; n < kCount; ++n) picked[n] = (lanes[n] < kCount ? a : b)[lanes[n] % kCount];
  return picked;
#else
  return __builtin_shuffle(a, b, lanes);
#endif
}

template <int Mask>
constexpr unsigned partner_lane(int lane) {
  return lane ^ Mask;
}

template <int Count, int Half>
constexpr unsigned interleaved_lane(int lane) {
  return Half * Count / 2 + lane / 2 + lane % 2 * Count;
}

// A perfect shuffle of the rows, done log2(Count) times, is the transpose.
template <class V, int Count>
CRF_INLINE void transpose(V (&rows)[Count]) {
#pragma GCC unroll 4
  for (int round = 1; round < Count; round *= 2) {
    V next[Count];
#pragma GCC unroll 8
    for (int n = 0; n < Count / 2; ++n) {
      next[2 * n] = permute<interleaved_lane<Count, 0>>(rows[n], rows[n + Count / 2]);
      next[2 * n + 1] = permute<interleaved_lane<Count, 1>>(rows[n], rows[n + Count / 2]);
    }
#pragma GCC unroll 16
    for (int n = 0; n < Count; ++n) rows[n] = next[n];
  }
}

// Every lane gets the combination of all lanes.
template <int Mask = 1, class V, class Combine>
CRF_INLINE V across(V value, Combine combine) {
  if constexpr (Mask == kLanes<ElementOf<V>>) {
    return value;
  } else {
    return across<2 * Mask>(combine(value, permute<partner_lane<Mask>>(value, value)), combine);
  }
}

template <class V>
CRF_INLINE V max_across(V value) {
  return across(value, [](V a, V b) { return max(a, b); });
}

template <class V>
CRF_INLINE V min_across(V value) {
  return across(value, [](V a, V b) { return min(a, b); });
}

template <class V>
CRF_INLINE V sum_across(V value) {
  return across(value, [](V a, V b) { return a + b; });
}

// Bit i is set where lane i of the two is equal.
template <class V>
CRF_INLINE unsigned equal_lanes(V a, V b) {
  constexpr bool kFloat = sizeof(ElementOf<V>) == 4;
#if defined(__AVX512F__)
  if constexpr (kFloat) return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ);
  if constexpr (!kFloat) return _mm512_cmp_pd_mask(a, b, _CMP_EQ_OQ);
#elif defined(__AVX2__)
  if constexpr (kFloat) return _mm256_movemask_ps(V(a == b));
  if constexpr (!kFloat) return _mm256_movemask_pd(V(a == b));
#else
  unsigned bits = 0;
  for (int lane = 0; lane < (kFloat ? 4 : 2); ++lane) bits |= unsigned(a[lane] == b[lane]) << lane;
  return bits;
#endif
}

// exp(x) for x <= 0, within 2 ulp. NaN stays NaN, and a result below the normal range is 0.
// x = n ln 2 + r with |r| <= ln(2) / 2, so exp(x) is 2^n times a short Taylor series in r.
template <class V>
CRF_INLINE V exp(V x) {
  using Scalar = ElementOf<V>;
  using Integers = Vector<Bits<Scalar>>;
  constexpr bool kFloat = sizeof(Scalar) == 4;
  constexpr int kMantissa = std::numeric_limits<Scalar>::digits - 1;
  constexpr int kDegree = kFloat ? 7 : 13;
  constexpr Scalar kRounder = kFloat ? 0x1.8p23 : 0x1.8p52;  // adding it leaves n in the low bits
  constexpr Scalar kLn2High = kFloat ? 0x1.62e4p-1 : 0x1.62e42feep-1;  // n times this is exact
  constexpr Scalar kLn2Low = kFloat ? 0x1.7f7d1cp-20 : 0x1.a39ef35793c76p-33;
  constexpr Scalar kLowest = kFloat ? -87.3 : -708.3;

  const V rounded = x * Scalar(1.4426950408889634) + kRounder;
  const V n = rounded - kRounder;
  const V r = (x - n * kLn2High) - n * kLn2Low;
  double coefficient = 1;
#pragma GCC unroll 16
  for (int k = 2; k <= kDegree; ++k) coefficient /= k;
  V series = broadcast(Scalar(coefficient));
#pragma GCC unroll 16
  for (int k = kDegree; k > 0; --k) {
    coefficient *= k;
    series = series * r + (k > 2 ? Scalar(coefficient) : Scalar(1));
  }
  const V power = V((Integers(rounded) << kMantissa) + std::bit_cast<Bits<Scalar>>(Scalar(1)));
  return x < kLowest ? V{} : series * power;
}

// Denormals are slow, so they read and round as zero while this lives. The mode is per thread.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(mode()) { set_mode(saved_ | kFlush); }
  ~FlushDenormals() { set_mode(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
#if defined(__SSE2__)
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t mode() { return _mm_getcsr(); }
  static void set_mode(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t mode() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t mode() { return 0; }
  static void set_mode(uint64_t) {}
#endif
  uint64_t saved_;
};

}  // namespace crf::simd
