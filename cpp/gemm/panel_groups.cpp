#include "gemm/panel_groups.h"

#include "simd/bfloat16.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Shorter sums of consecutive tiles overlap in the core's reorder buffer.
constexpr Index min_grouped_depth = 64;
// Measured: more streams are no faster.
constexpr int max_group_panels = 4;

template <int Rows, int Panels, bool IsPaired>
void multiply_panel_group(const StridedMatrix& a, const PanelMatrix& b, const OutputMatrix& c, Index depth) {
  constexpr int vector_count = Panels * panel_vectors;
  Vector sums[Rows][vector_count];  // NOLINT(*-avoid-c-arrays): std::array drops vector alignment
  const auto for_each_sum = [&](const auto& body) FASTNN_INLINE_LAMBDA {
#pragma GCC unroll 16
    for (int v = 0; v < vector_count; ++v) {
#pragma GCC unroll 4
      for (int m = 0; m < Rows; ++m) {
        body(sums[m][v], m, v);
      }
    }
  };
  for_each_sum([&](Vector& sum, int m, int v) FASTNN_INLINE_LAMBDA {
    sum = c.accumulate ? FullAccess::load(c.data + m * c.row_stride + v * lanes) : Vector(0.0F);
  });
  for (Index k = 0; k < depth; ++k) {
    for_each_sum([&](Vector& sum, int m, int v) FASTNN_INLINE_LAMBDA {
      const Vector left(a.data[a.get_row_offset(m) + a.get_column_offset(k)]);
      const Vector right = FullAccess::load(b.data + b.get_offset(k, v * lanes));
      sum = IsPaired ? add_pair_products(left, right, sum) : xsimd::fma(left, right, sum);
    });
  }
  for_each_sum([data = c.data, stride = c.row_stride](Vector& sum, int m, int v)
                   FASTNN_INLINE_LAMBDA { FullAccess::store(data + m * stride + v * lanes, sum); });
}

// Continues from `column` with groups of `Panels`, then with smaller ones. Returns the first remaining
// column.
template <int Rows, int Panels = std::min(panel_rows / Rows, max_group_panels)>
Index multiply_groups_from(Index column, const StridedMatrix& a, const PanelMatrix& b, const OutputMatrix& c,
                           const GemmShape& shape) {
  const auto multiply =
      b.is_paired ? multiply_panel_group<Rows, Panels, true> : multiply_panel_group<Rows, Panels, false>;
  for (; column + Panels * panel_width <= shape.column_count; column += Panels * panel_width) {
    multiply(a, b.slice_from(0, column), c.slice_from(0, column), shape.depth);
  }
  if constexpr (Panels > 2) {
    return multiply_groups_from<Rows, Panels - 1>(column, a, b, c, shape);
  }
  return column;
}

}  // namespace

Index multiply_panel_groups(const StridedMatrix& a, const PanelMatrix& b, const OutputMatrix& c,
                            const GemmShape& shape) {
  if (shape.depth < min_grouped_depth || c.epilogue.addend == c.data || c.epilogue.mask == c.data) {
    return 0;
  }
  static_assert(max_grouped_rows == 3);
  switch (shape.row_count) {
    case 1:
      return multiply_groups_from<1>(0, a, b, c, shape);
    case 2:
      return multiply_groups_from<2>(0, a, b, c, shape);
    case 3:
      return multiply_groups_from<3>(0, a, b, c, shape);
    default:
      return 0;
  }
}

}  // namespace fastnn::FASTNN_ISA
