// SIMD vectors and scratch arrays of dual numbers. Vector<Dual<Scalar>> is a pair of vectors.
#pragma once

#include <algorithm>

#include "core/buffer.h"
#include "core/dual.h"
#include "core/simd.h"

namespace crf::simd {

template <class Scalar, int Bytes>
struct VectorOf<Dual<Scalar>, Bytes> {
  using Type = Dual<typename VectorOf<Scalar, Bytes>::Type>;
};

template <class Scalar>
CRF_INLINE Vector<Dual<Scalar>> broadcast(Dual<Scalar> x) {
  return {broadcast(x.value), broadcast(x.tangent)};
}

template <class Scalar>
CRF_INLINE Vector<Dual<Scalar>> load(DualPointer<Scalar> from) {
  return {load(from.value), load(from.tangent)};
}

template <class Scalar>
CRF_INLINE void store(DualPointer<Scalar> to, Vector<Dual<Scalar>> x) {
  store(to.value, x.value), store(to.tangent, x.tangent);
}

template <class Scalar>
CRF_INLINE Vector<Dual<Scalar>> load_first(DualInput<Scalar> from, int count, Scalar fill) {
  const Vector<Scalar> value = load_first(from.value, count, fill), zero{};
  const Vector<Scalar> tangent = from.tangent ? load_first(from.tangent, count) : zero;
  return {value, value == -Scalar(INFINITY) ? zero : tangent};
}

template <class Scalar>
CRF_INLINE void store_first(DualPointer<Scalar> to, int count, Vector<Dual<Scalar>> x) {
  store_first(to.value, count, x.value), store_first(to.tangent, count, x.tangent);
}

template <class V>
CRF_INLINE void add_widened(DualPointer<double> to, Dual<V> x) {
  add_widened(to.value, x.value), add_widened(to.tangent, x.tangent);
}

template <class V>
CRF_INLINE Dual<V> exp(Dual<V> x) {
  const V value = exp(x.value);
  return {value, value * x.tangent};
}

// Calls a linear function of vectors on values and on tangents.
template <class Linear, class V, class... Vs>
CRF_INLINE auto by_parts(const Linear& linear, V x, Vs... others) {
  if constexpr (kIsDual<V>) {
    return dual_of(linear(x.value, others.value...), linear(x.tangent, others.tangent...));
  } else {
    return linear(x, others...);
  }
}

template <class V>
CRF_INLINE auto lane(V x, int n) {
  return by_parts([n](auto part) CRF_INLINE_LAMBDA { return part[n]; }, x);
}

template <class V>
CRF_INLINE auto total(V x) {
  return by_parts([](auto part) CRF_INLINE_LAMBDA { return sum_across(part)[0]; }, x);
}

template <int Parity>
constexpr unsigned alternate_lane(int lane) {
  return 2 * lane + Parity;
}

// Lane n gets the sum of lanes 2n and 2n + 1, of low and high laid end to end.
template <class V>
CRF_INLINE V add_neighbours(V low, V high) {
  const auto halve = [](auto a, auto b) CRF_INLINE_LAMBDA {
    return permute<alternate_lane<0>>(a, b) + permute<alternate_lane<1>>(a, b);
  };
  return by_parts(halve, low, high);
}

// Lane n gets the total of rows[n], for a third of the work of summing each. It spoils the rows.
template <class V, int Count>
CRF_INLINE V totals(V (&rows)[Count]) {
#pragma GCC unroll 4
  for (int left = Count / 2; left > 0; left /= 2) {
#pragma GCC unroll 8
    for (int n = 0; n < left; ++n) rows[n] = add_neighbours(rows[2 * n], rows[2 * n + 1]);
  }
  return rows[0];
}

}  // namespace crf::simd

namespace crf {

template <class Number>
Pointer<Number> reserve_numbers(Buffer<Plain<Number>>& memory, int64_t count) {
  if constexpr (kIsDual<Number>) {
    const int64_t apart = round_up<int64_t>(count, 32) + 16;  // aligned, and in other cache sets
    Plain<Number>* const data = memory.reserve(apart + count);
    return {data, data + apart};
  } else {
    return memory.reserve(count);
  }
}

// Values and tangents alike become `filler`.
template <class Array>
CRF_INLINE void fill_numbers(Array to, int64_t count, double filler = 0) {
  std::fill_n(value_of(to), count, std::remove_pointer_t<decltype(value_of(to))>(filler));
  if constexpr (std::is_class_v<Array>) fill_numbers(to.tangent, count, filler);
}

template <class From, class To>
CRF_INLINE void copy_numbers(From from, int64_t count, To to) {
  std::copy_n(value_of(from), count, value_of(to));
  if constexpr (std::is_class_v<To>) copy_numbers(from.tangent, count, to.tangent);
}

template <class From, class To>
CRF_INLINE void add_numbers(From from, int64_t count, To to) {
  for (int64_t n = 0; n < count; ++n) value_of(to)[n] += value_of(from)[n];
  if constexpr (std::is_class_v<To>) {
    for (int64_t n = 0; n < count; ++n) to.tangent[n] += from.tangent[n];
  }
}

}  // namespace crf
