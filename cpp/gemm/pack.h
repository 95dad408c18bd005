// Packs the right GEMM operand into panels that the microkernel reads sequentially.
#pragma once

#include "gemm/bfloat16_pairs.h"

namespace fastnn::FASTNN_ISA {

// The layout of a packed matrix of `depth` rows, or pairs of rows. Python obtains its size through
// `count_packed_columns`.
struct PackedLayout {
  Index depth;
  Index column_count;
  bool is_paired = false;

  static PackedLayout create(Index value_count, Index column_count, bool is_paired) {
    return {get_stored_depth(value_count, is_paired), column_count, is_paired};
  }

  Index row_stride() const { return std::min(panel_width, round_up(column_count, lanes)); }
  Index size() const { return checked_multiply(depth, round_up(column_count, row_stride())); }
  PanelMatrix view_panels(const float* data) const {
    return {data, depth * row_stride(), row_stride(), is_paired};
  }
};

// B[k, n] = data[k * row_stride + n * column_stride]; one of the strides is 1.
struct UnpackedMatrix {
  const float* data;
  Index row_stride;
  Index column_stride;
  // If positive, the matrix has this many rows and is rounded to bfloat16, and k counts pairs of rows.
  Index unpaired_row_count = 0;

  bool is_paired() const { return unpaired_row_count > 0; }
  UnpackedMatrix view_as_pairs(bool is_paired, Index row_count) const {
    return {data, row_stride, column_stride, is_paired ? row_count : 0};
  }

  UnpackedMatrix slice_from(Index k, Index n) const {
    const Index row = is_paired() ? 2 * k : k;
    return {data + row * row_stride + n * column_stride, row_stride, column_stride,
            is_paired() ? unpaired_row_count - row : 0};
  }
};

// Copies the top left of `matrix` to `rows` and `columns` of the packed matrix at `packed`, and zero-pads the
// last vector. `columns` begins at a multiple of `lanes`.
void pack_panels(const UnpackedMatrix& matrix, const PackedLayout& packed_layout, float* packed, Range rows,
                 Range columns);

}  // namespace fastnn::FASTNN_ISA
