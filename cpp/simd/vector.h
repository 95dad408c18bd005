// The vector type of the instruction set that this object is compiled for.
//
// Everything under simd/, gemm/ and kernels/ that includes this header is compiled once per
// instruction set, into the namespace FASTNN_ISA.
#pragma once

#include <array>
#include <cstring>
#include <limits>
#include <xsimd/xsimd.hpp>

#include "base/index.h"

#define FASTNN_INLINE inline __attribute__((always_inline))
#define FASTNN_INLINE_LAMBDA __attribute__((always_inline))

namespace fastnn::FASTNN_ISA {

using Vector = xsimd::batch<float, FASTNN_ARCH>;
using Bits = xsimd::batch<std::uint32_t, FASTNN_ARCH>;
using IntVector = xsimd::batch<std::int32_t, FASTNN_ARCH>;
using Mask = Vector::batch_bool_type;

constexpr Index lanes = Vector::size;
constexpr int vector_registers = FASTNN_REGISTERS;
constexpr float infinity = std::numeric_limits<float>::infinity();

// Returns the vector (0, 1, 2, ...).
template <class Lane>
FASTNN_INLINE auto get_lane_indices() {
  std::array<Lane, lanes> indices{};
  for (Index lane = 0; lane < lanes; ++lane) {
    indices[lane] = static_cast<Lane>(lane);
  }
  return xsimd::batch<Lane, FASTNN_ARCH>::load_unaligned(indices.data());
}

// Access to all lanes of a vector in memory. `MaskedAccess` has the same interface.
struct FullAccess {
  FullAccess() = default;
  explicit FullAccess(Index /*count*/) {}

  FASTNN_INLINE static Vector load(const float* source) { return Vector::load_unaligned(source); }
  FASTNN_INLINE static void store(float* destination, Vector value) { value.store_unaligned(destination); }
  FASTNN_INLINE static Vector fill_unused_lanes(Vector value, float /*fill_value*/) { return value; }
};

// Access to the first `count` lanes, where `count < lanes` except on AVX-512, whose masks cost nothing. The
// other lanes load as zero and their memory is never accessed.
class MaskedAccess {
 public:
  FASTNN_INLINE explicit MaskedAccess(Index count)
      : mask_(get_lane_indices<float>() < Vector(static_cast<float>(count))), count_(count) {}

  // Returns `value` with `fill_value` in the unused lanes.
  FASTNN_INLINE Vector fill_unused_lanes(Vector value, float fill_value) const {
    return xsimd::select(mask_, value, Vector(fill_value));
  }

// GCC's AddressSanitizer does not check masked instructions.
#if defined(__AVX512F__) && !defined(FASTNN_SANITIZE)
  FASTNN_INLINE Vector load(const float* source) const { return _mm512_maskz_loadu_ps(mask_, source); }
  FASTNN_INLINE void store(float* destination, Vector value) const {
    _mm512_mask_storeu_ps(destination, mask_, value);
  }
#elif defined(__AVX2__) && !defined(FASTNN_SANITIZE)
  FASTNN_INLINE Vector load(const float* source) const {
    return _mm256_maskload_ps(source, _mm256_castps_si256(mask_));
  }
  FASTNN_INLINE void store(float* destination, Vector value) const {
    // AMD's masked store takes at least 18 micro-ops, so this stores 4, 2 and 1 lanes separately.
    __m128 remaining = _mm256_castps256_ps128(value);
    if (count_ >= 4) {
      _mm_storeu_ps(destination, remaining);
      remaining = _mm256_extractf128_ps(value, 1);
    }
    if ((count_ & 2) != 0) {
      _mm_storel_pi(reinterpret_cast<__m64*>(destination + (count_ & 4)), remaining);
      remaining = _mm_movehl_ps(remaining, remaining);
    }
    if ((count_ & 1) != 0) {
      _mm_store_ss(destination + (count_ & 6), remaining);
    }
  }
#else
  FASTNN_INLINE Vector load(const float* source) const {
    std::array<float, lanes> values{};
    copy_active_lanes(source, values.data());
    return FullAccess::load(values.data());
  }
  FASTNN_INLINE void store(float* destination, Vector value) const {
    std::array<float, lanes> values{};
    FullAccess::store(values.data(), value);
    copy_active_lanes(values.data(), destination);
  }
#endif

 private:
  FASTNN_INLINE void copy_active_lanes(const float* source, float* destination) const {
    for (Index lane = 0; lane < lanes; ++lane) {
      if (lane < count_) {
        std::memcpy(destination + lane, source + lane, sizeof(float));  // the memory may hold integers
      }
    }
  }

  Mask mask_;
  Index count_;
};

template <class Access>
FASTNN_INLINE IntVector load_integers(const Access& access, const std::int32_t* source) {
  return xsimd::bitwise_cast<std::int32_t>(access.load(reinterpret_cast<const float*>(source)));
}

template <class Access>
FASTNN_INLINE void store_integers(const Access& access, std::int32_t* destination, IntVector value) {
  access.store(reinterpret_cast<float*>(destination), xsimd::bitwise_cast<float>(value));
}

FASTNN_INLINE IntVector broadcast_index(Index index) { return {static_cast<std::int32_t>(index)}; }

// Calls body(index, access) for each vector of `range`. The masked tail runs the same arithmetic as full
// vectors, so an element's result does not depend on its index.
template <class Body>
FASTNN_INLINE void for_each_vector(Range range, const Body& body) {
  Index index = range.begin;
  for (; index + lanes <= range.end; index += lanes) {
    body(index, FullAccess{});
  }
  if (index < range.end) {
    body(index, MaskedAccess(range.end - index));
  }
}

template <class Body>
FASTNN_INLINE void for_each_vector(Index count, const Body& body) {
  for_each_vector(Range{0, count}, body);
}

// For spans too short to amortize a call to memcpy or memset.
FASTNN_INLINE void copy_floats(const float* source, float* destination, Index count) {
  for_each_vector(count, [=](Index index, auto access) {
    access.store(destination + index, access.load(source + index));
  });
}

// For spans that may exceed the cache. memmove aligns its stores, which halves their cost.
FASTNN_INLINE void copy_span(const float* source, float* destination, Index count) {
  constexpr Index min_memmove_count = 256;
  if (count >= min_memmove_count) {
    std::memmove(destination, source, count * sizeof(float));
  } else {
    copy_floats(source, destination, count);
  }
}

FASTNN_INLINE void zero_floats(float* destination, Index count) {
  for_each_vector(count, [=](Index index, auto access) { access.store(destination + index, Vector(0.0F)); });
}

}  // namespace fastnn::FASTNN_ISA
