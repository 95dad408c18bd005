// Self-gated activations, y = x * gate(x). Elementwise kernels and GEMM epilogues share these definitions, so
// fusion does not change a result.
#pragma once

#include "simd/math.h"

namespace fastnn::FASTNN_ISA {

// An inlined caller pays only for the members that it reads.
struct ValueAndDerivative {
  Vector value;
  Vector derivative;
};

// Exactly zero for x < -87, where even the smallest normal number would be visible in a product.
FASTNN_INLINE Vector compute_sigmoid_gate(Vector x) { return zero_where(x < Vector(-87.0F), sigmoid(x)); }

FASTNN_INLINE ValueAndDerivative evaluate_silu(Vector x) {
  const Vector gate = compute_sigmoid_gate(x);
  return {x * gate, xsimd::fma(x, xsimd::fnma(gate, gate, gate), gate)};
}

FASTNN_INLINE ValueAndDerivative evaluate_gelu(Vector x) {
  const Gaussian gaussian(x);
  return {x * gaussian.cdf, xsimd::fma(x, gaussian.density, gaussian.cdf)};
}

// The gate is (1 + tanh(u)) / 2 = sigmoid(2 u), where u = sqrt(2 / pi) * (x + 0.044715 x^3).
FASTNN_INLINE ValueAndDerivative evaluate_gelu_tanh(Vector x) {
  constexpr float linear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  constexpr float cubic = 0.044715F * linear;
  // The gate is exactly 0 or 1 beyond this limit, which keeps the derivative's factors finite.
  const Vector square = xsimd::min(x * x, Vector(144.0F));
  const Vector gate = compute_sigmoid_gate(x * xsimd::fma(square, Vector(cubic), Vector(linear)));
  const Vector slope = xsimd::fma(square, Vector(3 * cubic), Vector(linear));
  return {x * gate, xsimd::fma(x, xsimd::fnma(gate, gate, gate) * slope, gate)};
}

}  // namespace fastnn::FASTNN_ISA
