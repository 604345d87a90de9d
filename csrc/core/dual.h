// Dual numbers, value + tangent * e with e^2 = 0, over scalars or vectors, on any device.
//
// A kernel that is written for a `Number` runs on plain scalars and on dual ones, and then carries
// the derivative along one direction through all that it computes. Every helper here has a plain
// twin that compiles to nothing.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/layout.h"

#ifdef __CUDACC__
#define CRF_DUAL __host__ __device__ __forceinline__
#else
#define CRF_DUAL inline __attribute__((always_inline))
#endif

namespace crf {

// A pair of scalars is aligned as one, so that a GPU moves it in one instruction.
template <class Part>
struct alignas(sizeof(Part) <= 8 ? 2 * sizeof(Part) : sizeof(Part)) Dual {
  Part value, tangent;

  Dual() = default;
  CRF_DUAL Dual(Part value, Part tangent) : value(value), tangent(tangent) {}
  template <class Other>
  CRF_DUAL explicit Dual(Dual<Other> other) : value(other.value), tangent(other.tangent) {}
};

template <class Number>
inline constexpr bool kIsDual = false;
template <class Part>
inline constexpr bool kIsDual<Dual<Part>> = true;

template <class Part>
CRF_DUAL Dual<Part> dual_of(Part value, Part tangent) {
  return {value, tangent};
}

template <class A, class B>
CRF_DUAL auto operator+(Dual<A> a, Dual<B> b) {
  return dual_of(a.value + b.value, a.tangent + b.tangent);
}
template <class A, class B>
CRF_DUAL auto operator-(Dual<A> a, Dual<B> b) {
  return dual_of(a.value - b.value, a.tangent - b.tangent);
}
template <class A, class B>
CRF_DUAL auto operator*(Dual<A> a, Dual<B> b) {
  return dual_of(a.value * b.value, a.tangent * b.value + a.value * b.tangent);
}
template <class A, class B>
CRF_DUAL auto operator/(Dual<A> a, Dual<B> b) {
  const auto quotient = a.value / b.value;
  return dual_of(quotient, (a.tangent - quotient * b.tangent) / b.value);
}

// The plain operand is a constant.
template <class A, class Constant>
CRF_DUAL auto operator+(Dual<A> a, Constant b) {
  return dual_of<decltype(a.value + b)>(a.value + b, a.tangent);
}
template <class A, class Constant>
CRF_DUAL auto operator-(Dual<A> a, Constant b) {
  return dual_of<decltype(a.value - b)>(a.value - b, a.tangent);
}
template <class A, class Constant>
CRF_DUAL auto operator*(Dual<A> a, Constant b) {
  return dual_of(a.value * b, a.tangent * b);
}

template <class A, class Other>
CRF_DUAL Dual<A>& operator+=(Dual<A>& a, Other b) {
  return a = Dual<A>(a + b);
}
template <class A, class Other>
CRF_DUAL Dual<A>& operator*=(Dual<A>& a, Other b) {
  return a = Dual<A>(a * b);
}

// sum + a * b, in the order that compiles to fused multiply-adds.
template <class Number>
CRF_DUAL Number multiply_add(Number a, Number b, Number sum) {
  if constexpr (kIsDual<Number>) {
    return {sum.value + a.value * b.value, sum.tangent + a.tangent * b.value + a.value * b.tangent};
  } else {
    return sum + a * b;
  }
}

template <class Number>
CRF_DUAL Number reciprocal(Number x) {
  if constexpr (kIsDual<Number>) {
    const auto inverse = 1 / x.value;
    return {inverse, -(x.tangent * inverse) * inverse};
  } else {
    return 1 / x;
  }
}

template <class Number>
CRF_DUAL Number exponential(Number x) {
  if constexpr (kIsDual<Number>) {
    const auto value = std::exp(x.value);
    return {value, value * x.tangent};
  } else {
    return std::exp(x);
  }
}

// Skips NaN in b.
template <class Number>
CRF_DUAL Number larger(Number a, Number b) {
  if constexpr (kIsDual<Number>) {
    return b.value > a.value ? b : a;
  } else {
    return std::fmax(a, b);
  }
}

// That of 0 is a constant -inf.
template <class Number>
CRF_DUAL Number logarithm(Number x) {
  if constexpr (kIsDual<Number>) {
    return {std::log(x.value), x.value == 0 ? 0 : x.tangent / x.value};
  } else {
    return std::log(x);
  }
}

// An array of dual numbers that is stored as two arrays. Write to it with put().
template <class Scalar>
struct DualPointer {
  Scalar* value = nullptr;
  Scalar* tangent = nullptr;

  CRF_DUAL explicit operator bool() const { return value; }
  CRF_DUAL DualPointer operator+(int64_t n) const { return {value + n, tangent + n}; }
  CRF_DUAL const Dual<Scalar> operator[](int64_t n) const { return {value[n], tangent[n]}; }
};

// The tangent of a score of -inf is 0, whatever is given: that of log p at p = 0 is not finite.
template <class Scalar>
CRF_DUAL Dual<Scalar> dual_score(Scalar score, Scalar tangent) {
  return {score, score == -INFINITY ? 0 : tangent};
}

// Scores and their tangents, as a caller gives them. Null tangents are 0.
template <class Scalar>
struct DualInput {
  const Scalar* value = nullptr;
  const Scalar* tangent = nullptr;

  CRF_DUAL explicit operator bool() const { return value; }
  CRF_DUAL DualInput operator+(int64_t n) const {
    return {value + n, tangent ? tangent + n : nullptr};
  }
  CRF_DUAL const Dual<Scalar> operator[](int64_t n) const {
    return dual_score(value[n], tangent ? tangent[n] : 0);
  }
};

template <class Number>
struct NumberTraits {
  using Plain = Number;
  using Wide = double;
  using Pointer = Number*;
  using Input = const Number*;
};

template <class Scalar>
struct NumberTraits<Dual<Scalar>> {
  using Plain = Scalar;
  using Wide = Dual<double>;
  using Pointer = DualPointer<Scalar>;
  using Input = DualInput<Scalar>;
};

template <class Number>
using Plain = typename NumberTraits<Number>::Plain;
template <class Number>
using Wide = typename NumberTraits<Number>::Wide;  // the same kind of number, in double
template <class Number>
using Pointer = typename NumberTraits<Number>::Pointer;
template <class Number>
using Input = typename NumberTraits<Number>::Input;

// The plain part of a number or of an array.
template <class Any>
CRF_DUAL auto value_of(Any x) {
  if constexpr (std::is_class_v<Any>) {
    return x.value;
  } else {
    return x;
  }
}

// x, with another value and the same tangent.
template <class Number>
CRF_DUAL Number with_value(Number x, Plain<Number> value) {
  if constexpr (kIsDual<Number>) {
    return {value, x.tangent};
  } else {
    return value;
  }
}

// A number whose tangent is 0.
template <class Number>
CRF_DUAL Number constant(Plain<Number> value) {
  if constexpr (kIsDual<Number>) {
    return {value, Plain<Number>{}};
  } else {
    return value;
  }
}

// A number whose tangent is its value, for filling with 0 or NaN.
template <class Number>
CRF_DUAL Number filler(Plain<Number> value) {
  if constexpr (kIsDual<Number>) {
    return {value, value};
  } else {
    return value;
  }
}

template <class Element, class Number>
CRF_DUAL void put(Element* to, Number x) {
  *to = Element(x);
}
template <class Scalar, class Part>
CRF_DUAL void put(DualPointer<Scalar> to, Dual<Part> x) {
  *to.value = Scalar(x.value), *to.tangent = Scalar(x.tangent);
}

}  // namespace crf
