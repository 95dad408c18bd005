// Rounds the left GEMM operand to bfloat16, in pairs along its depth. An odd depth is padded with a zero.
#pragma once

#include "base/buffer.h"
#include "gemm/microkernel.h"

namespace fastnn::FASTNN_ISA {

// Returns the number of floats that store `depth` values.
constexpr Index get_stored_depth(Index depth, bool is_paired) {
  return is_paired ? ceil_div(depth, 2) : depth;
}

// Converts `count` contiguous values to pairs.
void pair_adjacent_values(const float* source, Index count, float* destination);

// Returns the row stride of the result of `pair_rows`.
constexpr Index get_paired_stride(Index depth) { return round_up_to_odd_cache_lines(ceil_div(depth, 2)); }

// Converts `row_count` rows of `a`, which has a depth stride of 1, to pairs in `destination`.
StridedMatrix pair_rows(const StridedMatrix& a, Index row_count, Index depth, float* destination);

// destination[i] = (first[i], second[i]) for i < count. A null `second` is treated as zeros.
void interleave_pairs(const float* first, const float* second, Index count, float* destination);

}  // namespace fastnn::FASTNN_ISA
