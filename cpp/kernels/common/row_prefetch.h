// Prefetching for kernels that access the rows of a table in an order that the hardware cannot predict.
#pragma once

#include "base/buffer.h"
#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

// In rows. Enough to cover the latency of L3 with rows of a few cache lines.
constexpr Index indexed_row_lookahead = 8;

// Rows of a table that fits in half of the smallest current L2 are likely in cache already.
constexpr bool should_prefetch_rows(Index table_float_count) { return table_float_count > 65536; }

// Requests the start of a row. The hardware prefetcher follows the rest of a long one.
FASTNN_INLINE void prefetch_row(const float* row, Index float_count) {
  const Index count = std::min(float_count, 8 * cache_line_floats);
  for (Index index = 0; index < count; index += cache_line_floats) {
    __builtin_prefetch(row + index);
  }
  __builtin_prefetch(row + count - 1);
}

// Returns the number of rows that cover the latency of memory, if each needs `float_count` floats.
constexpr Index choose_row_prefetch_distance(Index float_count) {
  constexpr Index lines_in_flight = 48;
  return std::clamp<Index>(lines_in_flight * cache_line_floats / float_count, 2, 16);
}

// Returns the cycles that one access to a random row of a table waits for memory, when many are in flight.
constexpr double estimate_row_miss_cycles(Index row_count, Index column_count) {
  constexpr Index max_cached_size = Index{1} << 20;
  constexpr Index cycles_per_line = 20;
  const Index line_count =
      row_count * column_count > max_cached_size ? ceil_div(column_count, cache_line_floats) : 0;
  return static_cast<double>(cycles_per_line * line_count);
}

}  // namespace fastnn::FASTNN_ISA
