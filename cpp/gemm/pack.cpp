#include "gemm/pack.h"

#include "simd/bfloat16.h"
#include "simd/transpose.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Packs one row from `Count` rows of `matrix`: one float32 row, two rows as pairs, or an odd last row.
template <int Count, bool IsPaired>
FASTNN_INLINE void pack_row(const UnpackedMatrix& matrix, const PanelMatrix panels, float* packed,
                            Range columns) {
  constexpr Index prefetch_distance = 4;  // the hardware does not prefetch across rows
  const float* const source = matrix.data;
  const Index stride = matrix.row_stride;
  const auto load_source = [=](Index column, auto access) FASTNN_INLINE_LAMBDA {
    const Vector first = access.load(source + column);
    return IsPaired ? pair_lanes(first, Count > 1 ? access.load(source + stride + column) : Vector(0.0F))
                    : first;
  };
  const Index full_panel_columns =
      columns.begin % panel_width == 0 ? columns.size() / panel_width * panel_width : 0;
  float* panel = packed + panels.get_offset(0, columns.begin);
  for (Index column = 0; column < full_panel_columns; column += panel_width, panel += panels.panel_stride) {
    for (Index index = 0; index < panel_width; index += lanes) {
      FullAccess::store(panel + index, load_source(column + index, FullAccess{}));
    }
    for (Index index = 0; index < Count * panel_width; index += cache_line_floats) {
      __builtin_prefetch(source + (prefetch_distance + index / panel_width) * stride + column +
                         index % panel_width);
    }
  }
  for_each_vector(
      Range{full_panel_columns, columns.size()}, [&](Index column, auto access) FASTNN_INLINE_LAMBDA {
        FullAccess::store(packed + panels.get_offset(0, columns.begin + column), load_source(column, access));
      });
}

void pack_rows(const UnpackedMatrix& matrix, const PanelMatrix& panels, float* packed, Range rows,
               Range columns) {
  for (Index row = 0; row < rows.size(); ++row) {
    const UnpackedMatrix submatrix = matrix.slice_from(row, 0);
    float* const destination = packed + panels.get_offset(rows.begin + row, 0);
    if (!matrix.is_paired()) {
      pack_row<1, false>(submatrix, panels, destination, columns);
    } else if (submatrix.unpaired_row_count > 1) {
      pack_row<2, true>(submatrix, panels, destination, columns);
    } else {
      pack_row<1, true>(submatrix, panels, destination, columns);
    }
  }
}

// Pairs values before transposing, which halves the data to transpose. Each of `lane_count` columns becomes a
// lane.
void transpose_pairs(const UnpackedMatrix& matrix, float* destination, Index destination_stride, Index depth,
                     Index lane_count) {
  constexpr Index chunk_size = 64;  // pairs per column
  alignas(64) std::array<float, lanes * chunk_size> pairs;
  for (Index first = 0; first < depth; first += chunk_size) {
    const UnpackedMatrix submatrix = matrix.slice_from(first, 0);
    const Index pair_count = std::min(chunk_size, depth - first);
    for (Index column = 0; column < lane_count; ++column) {
      pair_adjacent_values(submatrix.slice_from(0, column).data,
                           std::min(2 * pair_count, submatrix.unpaired_row_count),
                           &pairs[column * chunk_size]);
    }
    transpose(pairs.data(), chunk_size, destination + first * destination_stride, destination_stride,
              lane_count, pair_count);
  }
}

void pack_columns(const UnpackedMatrix& matrix, const PanelMatrix& panels, float* packed, Range rows,
                  Range columns) {
  for (Index column = 0; column < columns.size(); column += lanes) {
    const Index count = std::min(lanes, columns.size() - column);
    float* destination = packed + panels.get_offset(rows.begin, columns.begin + column);
    for (Index k = 0; count < lanes && k < rows.size(); ++k) {
      FullAccess::store(destination + k * panels.row_stride, Vector(0.0F));
    }
    const UnpackedMatrix source = matrix.slice_from(0, column);
    if (matrix.is_paired()) {
      transpose_pairs(source, destination, panels.row_stride, rows.size(), count);
    } else {
      transpose(source.data, matrix.column_stride, destination, panels.row_stride, count, rows.size());
    }
  }
}

}  // namespace

void pack_panels(const UnpackedMatrix& matrix, const PackedLayout& packed_layout, float* packed, Range rows,
                 Range columns) {
  const auto pack_function = matrix.column_stride == 1 ? pack_rows : pack_columns;
  pack_function(matrix, packed_layout.view_panels(packed), packed, rows, columns);
}

}  // namespace fastnn::FASTNN_ISA
