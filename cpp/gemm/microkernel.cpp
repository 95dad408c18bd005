#include "gemm/microkernel.h"

#include <utility>

#include "base/buffer.h"
#include "gemm/panel_groups.h"
#include "simd/bfloat16.h"
#include "simd/math.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Two FMA units with a latency of four cycles need eight independent accumulators. More than eight rows would
// not leave a general-purpose register for each row's pointer.
constexpr int get_tile_rows(int vector_count) { return vector_count == panel_vectors ? panel_rows : 8; }

// An optimization barrier for `value`. The compiler would otherwise keep an induction variable for each row
// of each operand, and spill them all.
template <class Value>
FASTNN_INLINE Value hide_from_optimizer(Value value) {
  asm("" : "+r"(value));
  return value;
}

// From this depth on, the arithmetic hides the memory latency and the cost of the prefetch instructions.
constexpr Index min_prefetch_depth = 96;

// Prefetches the operands of the tile's epilogue, and the next tile of C.
template <int Rows, int Vectors>
FASTNN_INLINE void prefetch_tile(const OutputMatrix& c, Index offset) {
  for (const float* tile : {c.epilogue.addend, c.epilogue.mask,
                            static_cast<const float*>(c.data + (c.accumulate ? Rows * c.row_stride : 0))}) {
    for (int m = 0; tile != nullptr && m < Rows; ++m) {
      for (Index index = 0; index < Vectors * lanes; index += cache_line_floats) {
        __builtin_prefetch(tile + offset + m * c.row_stride + index);
      }
    }
  }
}

// A left operand of bfloat16 pairs.
template <class Left>
struct PairedMatrix : Left {};

template <class Left>
constexpr bool is_paired_matrix =
    std::is_same_v<Left, PairedMatrix<StridedMatrix>> || std::is_same_v<Left, PairedMatrix<GatheredMatrix>>;

// One panel of a GEMM. Its last vector has `tail_column_count` valid columns.
template <class Left>
struct Panel {
  Left a;
  const float* b;
  Index b_stride;
  const OutputMatrix& c;
  Index first_column;
  Index tail_column_count;
  Index depth;
};

// Register accumulators for `Rows` rows of `Vectors` vectors. `TailAccess` accesses each row's last vector.
template <int Rows, int Vectors, class TailAccess>
class Tile {
 public:
  FASTNN_INLINE Tile(Index row_stride, TailAccess tail_access)
      : row_stride_(row_stride), tail_access_(tail_access) {}

  FASTNN_INLINE void initialize_sums(const float* source) {
    if (source != nullptr) {
      combine_with_tile(source, [](Vector, Vector stored) FASTNN_INLINE_LAMBDA { return stored; });
    } else {
      for_each_sum([](Vector& sum, int, int) FASTNN_INLINE_LAMBDA { sum = Vector(0.0F); });
    }
  }

  template <class Left>
  FASTNN_INLINE void accumulate_products(const Left a, const float* b, Index b_stride, Index depth,
                                         Prefetcher* prefetcher) {
    std::array<const float*, Rows> rows;
#pragma GCC unroll 8
    for (int m = 0; m < Rows; ++m) {
      if constexpr (std::is_base_of_v<StridedMatrix, Left>) {
        rows[m] = hide_from_optimizer(m == 0 ? a.data : rows[m - 1] + a.row_stride);
      } else {
        rows[m] = a.data + a.get_row_offset(m);
      }
    }
    const Index interval = prefetcher != nullptr ? prefetch_interval : depth;
    for (Index first = 0; first < depth; first += interval) {
      if (prefetcher != nullptr) {
        prefetcher->advance();
      }
      add_terms(a, rows, b + first * b_stride, b_stride, {first, std::min(first + interval, depth)});
    }
  }

  template <class Left>
  FASTNN_INLINE void add_terms(const Left a, const std::array<const float*, Rows>& rows, const float* b,
                               Index b_stride, Range depths) {
#pragma GCC unroll 2
    for (Index k = depths.begin; k < depths.end; ++k, b += b_stride) {
      const Index column = hide_from_optimizer(a.get_column_offset(k));  // one index for all rows
      for_each_sum([&](Vector& sum, int m, int v) FASTNN_INLINE_LAMBDA {
        if constexpr (std::is_same_v<Left, LanewiseMatrix>) {
          sum = xsimd::fma(load_vector(rows[m] + column, v), load_vector(b, v), sum);
        } else if constexpr (is_paired_matrix<Left>) {
          sum = add_pair_products(Vector(rows[m][column]), FullAccess::load(b + v * lanes), sum);
        } else {
          sum = xsimd::fma(Vector(rows[m][column]), FullAccess::load(b + v * lanes), sum);
        }
      });
    }
  }

  FASTNN_INLINE void apply_epilogue(const Epilogue& epilogue, Index offset, Index column) {
    if (epilogue.bias != nullptr) {
      const float* bias = epilogue.bias + column;
      for_each_sum([&](Vector& sum, int, int v) FASTNN_INLINE_LAMBDA { sum += load_vector(bias, v); });
    }
    if (epilogue.addend != nullptr) {
      combine_with_tile(epilogue.addend + offset, std::plus<>());
    }
    if (epilogue.relu) {
      for_each_sum([](Vector& sum, int, int) FASTNN_INLINE_LAMBDA { sum = relu(sum); });
    }
    if (epilogue.mask != nullptr) {
      combine_with_tile(epilogue.mask + offset,
                        [](Vector sum, Vector y) FASTNN_INLINE_LAMBDA { return relu_gradient(sum, y); });
    }
  }

  FASTNN_INLINE void store_sums(float* row) {
    for_each_sum([&](Vector& sum, int m, int v) FASTNN_INLINE_LAMBDA {
      row = m > 0 && v == 0 ? hide_from_optimizer(row + row_stride_) : row;
      v + 1 < Vectors ? FullAccess::store(row + v * lanes, sum) : tail_access_.store(row + v * lanes, sum);
    });
  }

 private:
  template <class Body>
  FASTNN_INLINE void for_each_sum(const Body& body) {
#pragma GCC unroll 8
    for (int m = 0; m < Rows; ++m) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        body(sums_[m][v], m, v);
      }
    }
  }

  FASTNN_INLINE Vector load_vector(const float* row, int v) const {
    return v + 1 < Vectors ? FullAccess::load(row + v * lanes) : tail_access_.load(row + v * lanes);
  }

  // sum = combine(sum, the corresponding vector of the tile in memory that begins at `row`)
  template <class Combine>
  FASTNN_INLINE void combine_with_tile(const float* row, const Combine& combine) {
    for_each_sum([&](Vector& sum, int m, int v) FASTNN_INLINE_LAMBDA {
      row = m > 0 && v == 0 ? hide_from_optimizer(row + row_stride_) : row;
      sum = combine(sum, load_vector(row, v));
    });
  }

  Vector sums_[Rows][Vectors];  // NOLINT(*-avoid-c-arrays): std::array drops vector alignment
  Index row_stride_;
  TailAccess tail_access_;
};

template <class Left, int Rows, int Vectors, class TailAccess>
void run_tiles(const Panel<Left>& panel, Range rows) {
  const OutputMatrix& c = panel.c;
  const bool has_epilogue = c.epilogue.is_enabled();
  for (Index row = rows.begin; row < rows.end; row += Rows) {
    const Index offset = hide_from_optimizer(row * c.row_stride + panel.first_column);
    Tile<Rows, Vectors, TailAccess> tile(c.row_stride, TailAccess(panel.tail_column_count));
    tile.initialize_sums(c.accumulate ? c.data + offset : nullptr);
    if (panel.depth >= min_prefetch_depth) {
      prefetch_tile<Rows, Vectors>(c, offset);
    }
    tile.accumulate_products(Left{panel.a.slice_from(row, 0)}, panel.b, panel.b_stride, panel.depth,
                             c.prefetcher);
    if (has_epilogue) {
      tile.apply_epilogue(c.epilogue, offset, panel.first_column);
    }
    tile.store_sums(c.data + offset);
  }
}

template <class Left, int Vectors, class TailAccess>
void run_panel(const Panel<Left>& panel, Index row_count) {
  constexpr int max_height = get_tile_rows(Vectors);
  static constexpr auto kernels_by_height = []<int... Indices>(std::integer_sequence<int, Indices...>) {
    return std::array{&run_tiles<Left, Indices + 1, Vectors, TailAccess>...};
  }(std::make_integer_sequence<int, max_height>());

  // A tile with few rows is bound by FMA latency, so tile heights differ by at most one.
  const Index tile_count = ceil_div(row_count, max_height);
  Index height = max_height;
  while ((height - 1) * tile_count >= row_count && height > 1) {
    --height;
  }
  const Index split_row = row_count - (height * tile_count - row_count) * (height - 1);
  kernels_by_height[height - 1](panel, {0, split_row});
  if (split_row < row_count) {
    kernels_by_height[height - 2](panel, {split_row, row_count});
  }
}

// Masks cost nothing on AVX-512, so one instantiation handles both full and partial panels there.
using FullTailAccess = std::conditional_t<lanes == 16, MaskedAccess, FullAccess>;

template <class Left>
void run_panels(const Left& a, const PanelMatrix& b, const OutputMatrix& c, const GemmShape& shape) {
  static constexpr auto kernels_by_width = []<int... Indices>(std::integer_sequence<int, Indices...>) {
    return std::array{std::array{&run_panel<Left, Indices + 1, MaskedAccess>,
                                 &run_panel<Left, Indices + 1, FullTailAccess>}...};
  }(std::make_integer_sequence<int, panel_vectors>());

  Panel<Left> panel{a, b.data, b.row_stride, c, 0, lanes, shape.depth};
  for (; panel.first_column < shape.column_count; panel.first_column += panel_width) {
    const Index column_count = std::min(panel_width, shape.column_count - panel.first_column);
    const Index full_vector_count = (column_count - 1) / lanes;
    panel.tail_column_count = column_count - full_vector_count * lanes;
    kernels_by_width[full_vector_count][panel.tail_column_count == lanes ? 1 : 0](panel, shape.row_count);
    panel.b += b.panel_stride;
  }
}

template <class Left>
void dispatch_precision(const Left& a, const PanelMatrix& b, const OutputMatrix& c, const GemmShape& shape) {
  b.is_paired ? run_panels(PairedMatrix<Left>{a}, b, c, shape) : run_panels(a, b, c, shape);
}

}  // namespace

void gemm_tiles(const StridedMatrix& a, const PanelMatrix& b, const OutputMatrix& c, const GemmShape& shape) {
  const Index grouped_columns =
      shape.row_count <= max_grouped_rows ? multiply_panel_groups(a, b, c, shape) : 0;
  if (grouped_columns == 0) {
    dispatch_precision(a, b, c, shape);
    return;
  }
  if (c.epilogue.is_enabled()) {  // a sum of no further terms applies it
    dispatch_precision(a, b, {c.data, c.row_stride, c.epilogue, true}, {shape.row_count, grouped_columns, 0});
  }
  dispatch_precision(a, b.slice_from(0, grouped_columns), c.slice_from(0, grouped_columns),
                     {shape.row_count, shape.column_count - grouped_columns, shape.depth});
}

void gemm_tiles(const GatheredMatrix& a, const PanelMatrix& b, const OutputMatrix& c,
                const GemmShape& shape) {
  dispatch_precision(a, b, c, shape);
}

void gemm_tiles(const LanewiseMatrix& a, const float* b, Index b_stride, const OutputMatrix& c,
                const GemmShape& shape) {
  for (Index column = 0; column < shape.column_count; column += lanes) {
    const LanewiseMatrix shifted{{a.data + column, a.row_offsets, a.depth_offsets}};
    const Index count = std::min(lanes, shape.column_count - column);
    const auto panel_kernel = count == lanes ? run_panel<LanewiseMatrix, 1, FullTailAccess>
                                             : run_panel<LanewiseMatrix, 1, MaskedAccess>;
    panel_kernel({shifted, b + column, b_stride, c, column, count, shape.depth}, shape.row_count);
  }
}

}  // namespace fastnn::FASTNN_ISA
