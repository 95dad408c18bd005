// Activations, and their gradients in terms of their outputs. All of them propagate NaN.
#pragma once

#include <bit>
#include <numbers>

#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

// Correctly rounded. On NEON, xsimd's versions are estimates, which return zero for a very large divisor.
#ifdef __aarch64__
FASTNN_INLINE Vector divide(Vector dividend, Vector divisor) { return vdivq_f32(dividend, divisor); }
FASTNN_INLINE Vector sqrt_exact(Vector x) { return vsqrtq_f32(x); }
#else
FASTNN_INLINE Vector divide(Vector dividend, Vector divisor) { return dividend / divisor; }
FASTNN_INLINE Vector sqrt_exact(Vector x) { return xsimd::sqrt(x); }
#endif

FASTNN_INLINE Vector zero_where(Mask mask, Vector value) { return xsimd::select(mask, Vector(0.0F), value); }

// Returns 1 if `value` is nonzero and 0 otherwise, for branchless counting.
FASTNN_INLINE int is_nonzero(float value) { return (std::bit_cast<std::uint32_t>(value) << 1U) != 0 ? 1 : 0; }

FASTNN_INLINE Vector relu(Vector x) { return zero_where(x < Vector(0.0F), x); }

// exp(x) = scale * (1 + expm1), where `scale` is a power of two. The sigmoid and tanh built on this are
// branchless and accurate to a few ULPs.
struct Exponential {
  Vector scale;
  Vector expm1;

  // Clamps `x` to [-88, 88], which keeps `scale` finite. At -88, `scale` is zero.
  FASTNN_INLINE explicit Exponential(Vector x) {
    x = xsimd::min(xsimd::max(x, Vector(-88.0F)), Vector(88.0F));
    // Adding 1.5 * 2^23 rounds to an integer, and 127 more makes the low bits a biased exponent.
    const Vector rounding_bias(0x1.8p23F + 127);
    const Vector biased = xsimd::fma(x, Vector(std::numbers::log2e_v<float>), rounding_bias);
    scale = xsimd::bitwise_cast<float>(xsimd::bitwise_cast<std::uint32_t>(biased) << 23);
    // log(2) is split into two terms. The product with the larger term is exact.
    const Vector exponent = biased - rounding_bias;
    const Vector remainder =
        xsimd::fnma(exponent, Vector(-2.12194440e-4F), xsimd::fnma(exponent, Vector(0.693359375F), x));
    // A minimax fit of (exp(r) - 1 - r) / r^2 for |r| <= log(2) / 2.
    Vector polynomial(0.00139464752F);
    for (const float coefficient : {0.00836660191F, 0.0416662817F, 0.166665429F, 0.500000006F}) {
      polynomial = xsimd::fma(polynomial, remainder, Vector(coefficient));
    }
    expm1 = xsimd::fma(remainder * remainder, polynomial, remainder);
  }

  FASTNN_INLINE Vector add_offset(float offset) const {
    return xsimd::fma(scale, expm1, scale + Vector(offset));
  }
  FASTNN_INLINE Vector value() const { return xsimd::fma(scale, expm1, scale); }
};

FASTNN_INLINE Vector sigmoid(Vector x) { return divide(Vector(1.0F), Exponential(-x).add_offset(1)); }

FASTNN_INLINE Vector tanh(Vector x) {
  const Vector expm1 = Exponential(x + x).add_offset(-1);
  return divide(expm1, expm1 + Vector(2.0F));
}

FASTNN_INLINE Vector relu_gradient(Vector upstream, Vector y) {
  return zero_where(y <= Vector(0.0F), upstream);
}

FASTNN_INLINE Vector sigmoid_gradient(Vector upstream, Vector y) { return upstream * xsimd::fnma(y, y, y); }

FASTNN_INLINE Vector tanh_gradient(Vector upstream, Vector y) {
  return upstream * xsimd::fnma(y, y, Vector(1.0F));
}

// log(1 + exp(x)), computed without overflow.
FASTNN_INLINE Vector softplus(Vector x) {
  return relu(x) + xsimd::log1p(Exponential(-xsimd::abs(x)).value());
}

// Returns value * sign(x), where sign(0) = 0.
FASTNN_INLINE Vector multiply_by_sign(Vector value, Vector x) {
  return zero_where(x == Vector(0.0F), value ^ (x & Vector(-0.0F)));
}

FASTNN_INLINE Vector clip(Vector x, Vector low, Vector high) {
  return xsimd::select(x < low, low, xsimd::select(x > high, high, x));
}

// The standard normal distribution at `x`. The tail is formula 7.1.26 of Abramowitz and Stegun, which is
// accurate to 1e-7 and shares its exponential with the density.
struct Gaussian {
  Vector density;
  Vector cdf;  // cumulative distribution function

  FASTNN_INLINE explicit Gaussian(Vector x) {
    constexpr float inverse_sqrt2 = std::numbers::sqrt2_v<float> / 2;
    const Vector exponential = Exponential(x * x * Vector(-0.5F)).value();
    const Vector t =
        divide(Vector(1.0F), xsimd::fma(xsimd::abs(x), Vector(0.3275911F * inverse_sqrt2), Vector(1.0F)));
    Vector polynomial(1.061405429F / 2);
    for (const float coefficient : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
      polynomial = xsimd::fma(polynomial, t, Vector(coefficient / 2));
    }
    const Vector tail = polynomial * t * exponential;
    density = exponential * Vector(std::numbers::inv_sqrtpi_v<float> * inverse_sqrt2);
    cdf = xsimd::select(x < Vector(0.0F), tail, Vector(1.0F) - tail);
  }
};

}  // namespace fastnn::FASTNN_ISA
