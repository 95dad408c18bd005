// Counter-based random numbers: a value depends only on its key and index, not on the thread or call order.
#pragma once

#include <initializer_list>

#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

// Hashes a few integers, such as seed, op, step and row, with SplitMix64's finalizer.
FASTNN_INLINE std::uint64_t hash_random_key(std::initializer_list<std::uint64_t> parts) {
  std::uint64_t key = 0;
  for (const std::uint64_t part : parts) {
    key += part + 0x9E3779B97F4A7C15U;
    key = (key ^ (key >> 30U)) * 0xBF58476D1CE4E5B9U;
    key = (key ^ (key >> 27U)) * 0x94D049BB133111EBU;
    key ^= key >> 31U;
  }
  return key;
}

using RandomIntegers = xsimd::batch<std::int32_t, FASTNN_ARCH>;
constexpr float random_integer_limit = 0x1p24F;

// Returns integers in [0, random_integer_limit) for consecutive indices starting at `first`. The hash is
// three multiply-xorshift rounds, and half of `key` is mixed in before each of the first two.
FASTNN_INLINE RandomIntegers generate_random_integers(std::uint64_t key, Index first) {
  Bits bits = get_lane_indices<std::uint32_t>() + Bits(static_cast<std::uint32_t>(key + first));
  bits = (bits ^ (bits >> 16)) * Bits(0x85EBCA6BU);
  bits = bits ^ Bits(static_cast<std::uint32_t>(key >> 32U));
  bits = (bits ^ (bits >> 13)) * Bits(0xC2B2AE35U);
  bits = (bits ^ (bits >> 16)) * Bits(0x9E3779B1U);
  return xsimd::bitwise_cast<std::int32_t>(bits >> 8);
}

// Returns the values of `generate_random_integers`, scaled to [0, 1).
FASTNN_INLINE Vector generate_uniform(std::uint64_t key, Index first) {
  return xsimd::to_float(generate_random_integers(key, first)) * Vector(1 / random_integer_limit);
}

}  // namespace fastnn::FASTNN_ISA
