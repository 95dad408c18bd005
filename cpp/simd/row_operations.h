// Row and column reductions of a matrix, and scaled addition of rows.
#pragma once

#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

FASTNN_INLINE float sum_row(const float* row, Index count) {
  Vector sum(0.0F);
  for_each_vector(count, [&](Index index, auto access) { sum += access.load(row + index); });
  return xsimd::reduce_add(sum);
}

FASTNN_INLINE float dot_product(const float* left, const float* right, Index count) {
  Vector sum(0.0F);
  for_each_vector(count, [&](Index index, auto access) {
    sum = xsimd::fma(access.load(left + index), access.load(right + index), sum);
  });
  return xsimd::reduce_add(sum);
}

// destination += scale * source
FASTNN_INLINE void add_scaled(const float* source, float scale, float* destination, Index count) {
  for_each_vector(count, [=](Index index, auto access) FASTNN_INLINE_LAMBDA {
    access.store(destination + index,
                 xsimd::fma(Vector(scale), access.load(source + index), access.load(destination + index)));
  });
}

// sums[n] = (accumulate ? sums[n] : 0) + the sum over m of values[m * row_stride + n]
inline void sum_columns(const float* values, Index row_stride, Index row_count, Index column_count,
                        float* sums, bool accumulate) {
  constexpr Index unroll_count = 8;  // rows, summed as a tree to hide addition latency
  if (!accumulate) {
    zero_floats(sums, column_count);
  }
  Index row = 0;
  for (; row + unroll_count <= row_count; row += unroll_count) {
    for_each_vector(column_count, [&](Index column, auto access) FASTNN_INLINE_LAMBDA {
      const auto sum_row_pair = [&](Index first) FASTNN_INLINE_LAMBDA {
        const float* source = values + (row + first) * row_stride + column;
        return access.load(source) + access.load(source + row_stride);
      };
      const Vector sum = (sum_row_pair(0) + sum_row_pair(2)) + (sum_row_pair(4) + sum_row_pair(6));
      access.store(sums + column, access.load(sums + column) + sum);
    });
  }
  for (; row < row_count; ++row) {
    for_each_vector(column_count, [&](Index column, auto access) FASTNN_INLINE_LAMBDA {
      const Vector value = access.load(values + row * row_stride + column);
      access.store(sums + column, access.load(sums + column) + value);
    });
  }
}

}  // namespace fastnn::FASTNN_ISA
