// The sine, the cosine and the error function, within 2 ULPs for every float32. A lane's result depends on no
// other lane, and NaN propagates.
#pragma once

#include <algorithm>

#include "simd/math.h"

namespace fastnn::FASTNN_ISA {

// Horner's scheme. `coefficients` begin with that of the highest power.
template <std::size_t Count>
FASTNN_INLINE Vector evaluate_polynomial(Vector x, const std::array<float, Count>& coefficients) {
  Vector result(coefficients[0]);
#pragma GCC unroll 8
  for (std::size_t index = 1; index < Count; ++index) {
    result = xsimd::fma(result, x, Vector(coefficients[index]));
  }
  return result;
}

// x = quadrant * pi / 2 + remainder (mod 2 pi), where `quadrant` is an integer and |remainder| <= pi / 4.
struct ReducedAngle {
  Vector quadrant;
  Vector remainder;
};

// Adding this rounds a float32 to an integer, which the low bits of the sum then hold.
constexpr float quadrant_rounding_bias = 0x1.8p23F;
// Up to here the quadrant has 14 bits, so its products with the 10-bit terms of pi / 2 are exact without FMA.
constexpr float max_small_angle = 16384;

// Cody and Waite's reduction.
FASTNN_INLINE ReducedAngle reduce_small_angle(Vector x) {
  const Vector bias(quadrant_rounding_bias);
  const Vector quadrant = xsimd::fma(x, Vector(2 * std::numbers::inv_pi_v<float>), bias) - bias;
#pragma GCC unroll 4
  for (const float term : {0x1.92p0F, 0x1.fb8p-12F, -0x1.5ep-23F, 0x1.0b4612p-34F}) {
    x = xsimd::fnma(quadrant, Vector(term), x);
  }
  return {quadrant, x};
}

// Payne and Hanek's reduction, in float64. The product of x with 28 bits of 1 / (2 pi) is exact, and so is
// the removal of its whole turns.
inline ReducedAngle reduce_large_angle(Vector x) {
  using Doubles = xsimd::batch<double, FASTNN_ARCH>;
  std::array<float, lanes> values{};
  FullAccess::store(values.data(), x);
  std::array<double, lanes> angles{};
  std::array<double, lanes> quadrants{};
  std::ranges::copy(values, angles.begin());
  for (std::size_t lane = 0; lane < angles.size(); lane += Doubles::size) {
    const Doubles angle = Doubles::load_unaligned(&angles[lane]);
    Doubles turns(0.0);
    for (const double term : {0x1.45f3068p-3, 0x1.727220ap-29, 0x1.29fc274p-58, 0x1.7d1f534p-86,
                              0x1.bb81b68p-115, 0x1.14acc9ep-141, 0x1.0e4107p-172}) {
      const Doubles product = angle * Doubles(term);
      turns += product - xsimd::nearbyint(product);
    }
    const Doubles quadrant = xsimd::nearbyint(turns * Doubles(4.0));
    quadrant.store_unaligned(&quadrants[lane]);
    ((turns * Doubles(4.0) - quadrant) * Doubles(std::numbers::pi / 2)).store_unaligned(&angles[lane]);
  }
  const auto round_to_vector = [&values](const std::array<double, lanes>& source) {
    std::ranges::transform(source, values.begin(), [](double value) { return static_cast<float>(value); });
    return FullAccess::load(values.data());
  };
  return {round_to_vector(quadrants), round_to_vector(angles)};
}

// Returns sin(x + QuadrantOffset * pi / 2).
template <std::uint32_t QuadrantOffset>
FASTNN_INLINE Vector compute_shifted_sine(Vector x) {
  ReducedAngle angle = reduce_small_angle(x);
  if (const Mask is_large = xsimd::abs(x) > Vector(max_small_angle); xsimd::any(is_large)) [[unlikely]] {
    const ReducedAngle large_angle = reduce_large_angle(x);
    angle = {xsimd::select(is_large, large_angle.quadrant, angle.quadrant),
             xsimd::select(is_large, large_angle.remainder, angle.remainder)};
  }
  // Chebyshev fits for |remainder| <= pi / 4.
  constexpr std::array sine_coefficients{-0.000195854334F, 0.00833273693F, -0.166666646F};
  constexpr std::array cosine_coefficients{2.44604823e-05F, -0.00138875636F, 0.0416666502F, -0.5F, 1.0F};
  const Vector square = angle.remainder * angle.remainder;
  const Vector sine =
      xsimd::fma(angle.remainder * square, evaluate_polynomial(square, sine_coefficients), angle.remainder);
  const Bits quadrant = xsimd::bitwise_cast<std::uint32_t>(
      angle.quadrant + Vector(quadrant_rounding_bias + static_cast<float>(QuadrantOffset)));
  const Mask is_even = xsimd::batch_bool_cast<float>((quadrant & Bits(1)) == Bits(0));
  return xsimd::select(is_even, sine, evaluate_polynomial(square, cosine_coefficients)) ^
         xsimd::bitwise_cast<float>((quadrant & Bits(2)) << 30);
}

FASTNN_INLINE Vector compute_sine(Vector x) { return compute_shifted_sine<0>(x); }
FASTNN_INLINE Vector compute_cosine(Vector x) { return compute_shifted_sine<1>(x); }

FASTNN_INLINE Vector compute_erf(Vector x) {
  // Chebyshev fits of erf(x) / x - 1 in x^2 for |x| < 1, and of log(1 - erf(x)) in x - 1 up to 4, where erf
  // rounds to 1.
  constexpr std::array center_coefficients{7.88249711e-05F, -0.000801885499F, 0.00518931194F, -0.0268543288F,
                                           0.112835975F,    -0.376126269F,    0.128379166F};
  constexpr std::array tail_coefficients{-1.33093904e-05F, 0.000224406302F, -0.00181093259F, 0.00973539979F,
                                         -0.0413141003F,   -0.843202937F,   -2.63895366F,    -1.84960584F};
  const Vector magnitude = xsimd::abs(x);
  // Without a fused multiply-add, the correction of a tiny x would be flushed to zero.
  const Vector center =
      xsimd::select(magnitude < Vector(1e-30F), x * Vector(2 * std::numbers::inv_sqrtpi_v<float>),
                    xsimd::fma(x, evaluate_polynomial(x * x, center_coefficients), x));
  const Vector excess = xsimd::min(magnitude, Vector(4.0F)) - Vector(1.0F);
  const Vector tail = Vector(1.0F) - Exponential(evaluate_polynomial(excess, tail_coefficients)).value();
  return xsimd::select(magnitude >= Vector(1.0F), tail | (x & Vector(-0.0F)), center);
}

FASTNN_INLINE Vector compute_erf_derivative(Vector x) {
  return Exponential(-(x * x)).value() * Vector(2 * std::numbers::inv_sqrtpi_v<float>);
}

}  // namespace fastnn::FASTNN_ISA
