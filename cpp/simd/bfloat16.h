// Pairs of bfloat16 values. Each pair occupies one float, with the first value in the low 16 bits.
//
// Only AVX-512 has bfloat16 instructions, and a CPU may lack them: see `Isa::has_bfloat16`. They are written
// in assembly, so that the build needs no flag that would let the compiler emit them elsewhere. Other
// instruction sets use a slow, bit-exact emulation for the tests.
#pragma once

#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

#ifdef __AVX512F__

inline bool has_bfloat16() { return static_cast<bool>(__builtin_cpu_supports("avx512bf16")); }

// Concatenates `first` and `second`, rounds to nearest, and pairs adjacent values.
FASTNN_INLINE Vector pair_adjacent_lanes(Vector first, Vector second) {
  __m512 pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first.data), "v"(second.data));
  return pairs;
}

// Pairs each lane of `first` with the same lane of `second`.
FASTNN_INLINE Vector pair_lanes(Vector first, Vector second) {
  const Bits halves = get_lane_indices<std::uint32_t>() * Bits(0x10001) + Bits(lanes << 16);
  return _mm512_castsi512_ps(
      _mm512_permutexvar_epi16(halves, _mm512_castps_si512(pair_adjacent_lanes(first, second))));
}

// sum + a.second * b.second + a.first * b.first, in that order
FASTNN_INLINE Vector add_pair_products(Vector a, Vector b, Vector sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.data) : "v"(a.data), "v"(b.data));
  return sum;
}

#else

inline bool has_bfloat16() { return true; }

FASTNN_INLINE Vector pair_lanes(Vector first, Vector second) {
  const auto round_to_bfloat16 = [](Vector value) {
    const Bits bits = xsimd::bitwise_cast<std::uint32_t>(value);
    const Vector nearest = xsimd::bitwise_cast<float>(bits + Bits(0x7fff) + ((bits >> 16) & Bits(1)));
    const Vector quiet = xsimd::bitwise_cast<float>(bits | Bits(0x400000));
    return xsimd::bitwise_cast<std::uint32_t>(xsimd::select(xsimd::isnan(value), quiet, nearest)) >> 16;
  };
  return xsimd::bitwise_cast<float>(round_to_bfloat16(first) | (round_to_bfloat16(second) << 16));
}

inline Vector pair_adjacent_lanes(Vector first, Vector second) {
  std::array<float, 2 * lanes> values;
  std::array<float, 2 * lanes> halves;
  FullAccess::store(values.data(), first);
  FullAccess::store(values.data() + lanes, second);
  for (Index index = 0; index < 2 * lanes; ++index) {
    halves[index % 2 * lanes + index / 2] = values[index];
  }
  return pair_lanes(FullAccess::load(halves.data()), FullAccess::load(halves.data() + lanes));
}

// The product of two bfloat16 values is exact in float32, so fusing it does not change the result.
FASTNN_INLINE Vector add_pair_products(Vector a, Vector b, Vector sum) {
  const auto unpack_first = [](Vector pairs) {
    return xsimd::bitwise_cast<float>(xsimd::bitwise_cast<std::uint32_t>(pairs) << 16);
  };
  const auto unpack_second = [](Vector pairs) {
    return pairs & xsimd::bitwise_cast<float>(Bits(0xffff0000));
  };
  return xsimd::fma(unpack_first(a), unpack_first(b), xsimd::fma(unpack_second(a), unpack_second(b), sum));
}

#endif

}  // namespace fastnn::FASTNN_ISA
