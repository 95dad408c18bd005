// The passes of a softmax over one row.
#pragma once

#include "simd/math.h"

namespace fastnn::FASTNN_ISA {

FASTNN_INLINE float find_row_maximum(const float* row, Index count) {
  Vector maximum(-infinity);
  for_each_vector(count, [&](Index index, auto access) {
    maximum = xsimd::max(maximum, access.fill_unused_lanes(access.load(row + index), -infinity));
  });
  return xsimd::reduce_max(maximum);
}

// destination = exp(row - maximum). Returns the sum. `destination` is padded to full vectors, since masked
// stores would delay the loads that follow.
FASTNN_INLINE float compute_shifted_exponentials(const float* row, Index count, float maximum,
                                                 float* destination) {
  Vector sum(0.0F);
  for_each_vector(count, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
    const Vector value =
        access.fill_unused_lanes(Exponential(access.load(row + index) - Vector(maximum)).value(), 0.0F);
    FullAccess::store(destination + index, value);
    sum += value;
  });
  return xsimd::reduce_add(sum);
}

constexpr double estimate_softmax_cycles(Index count) {
  return 30 + 14.0 * static_cast<double>(ceil_div(count, lanes));
}

}  // namespace fastnn::FASTNN_ISA
