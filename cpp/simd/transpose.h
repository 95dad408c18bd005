// Matrix transposition by square tiles in registers.
#pragma once

#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

#ifdef __AVX2__
using NarrowVector = xsimd::batch<float, xsimd::avx2>;
#else
using NarrowVector = xsimd::make_sized_batch_t<float, 4>;
#endif

// xsimd transposes 16 lanes through memory, so wider instruction sets use `NarrowVector`.
using TransposeTileRow = std::conditional_t<lanes <= 8, Vector, NarrowVector>;
constexpr Index transpose_tile_size = TransposeTileRow::size;

// destination[j * destination_stride + i] = source[i * source_stride + j], for i, j < transpose_tile_size
FASTNN_INLINE void transpose_tile(const float* source, Index source_stride, float* destination,
                                  Index destination_stride) {
  TransposeTileRow rows[transpose_tile_size];  // NOLINT(*-avoid-c-arrays): std::array drops vector alignment
#pragma GCC unroll 8
  for (Index i = 0; i < transpose_tile_size; ++i) {
    rows[i] = TransposeTileRow::load_unaligned(source + i * source_stride);
  }
  xsimd::transpose(rows, rows + transpose_tile_size);
#pragma GCC unroll 8
  for (Index j = 0; j < transpose_tile_size; ++j) {
    rows[j].store_unaligned(destination + j * destination_stride);
  }
}

// Transposes a block of any size, with the indexing of `transpose_tile`.
inline void transpose(const float* source, Index source_stride, float* destination, Index destination_stride,
                      Index row_count, Index column_count) {
  if (row_count < transpose_tile_size || column_count < transpose_tile_size) {
    for (Index j = 0; j < column_count; ++j) {
      for (Index i = 0; i < row_count; ++i) {
        destination[j * destination_stride + i] = source[i * source_stride + j];
      }
    }
    return;
  }
  // If a dimension is not a multiple of the tile size, its last tile overlaps the previous one.
  for (Index row = 0; row < row_count; row += transpose_tile_size) {
    const Index i = std::min(row, row_count - transpose_tile_size);
    for (Index column = 0; column < column_count; column += transpose_tile_size) {
      const Index j = std::min(column, column_count - transpose_tile_size);
      transpose_tile(source + i * source_stride + j, source_stride, destination + j * destination_stride + i,
                     destination_stride);
    }
  }
}

}  // namespace fastnn::FASTNN_ISA
