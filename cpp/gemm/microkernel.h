// The GEMM microkernel used by every dense, convolution and recurrent kernel:
//
//     C[m, n] = epilogue(initial + sum over k of A(m, k) * B[k, n]),    initial = C[m, n] or 0
//
// A is read one scalar at a time, at get_row_offset(m) + get_column_offset(k), so it may be a matrix, its
// transpose, or the patches of an image, with no im2col buffer. B is read in full vectors: its rows must be
// readable up to a multiple of `lanes`. C is accessed only within its bounds.
//
// Terms are added in order of k, one FMA each, starting from C if `accumulate` is set. The result is
// therefore bit-identical for every partition into blocks or tasks.
//
// If B `is_paired`, each float of A and B holds two bfloat16 values with consecutive k, and k and the depth
// count such pairs. C stays float32.
#pragma once

#include "gemm/prefetcher.h"
#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

// A tile of this size uses three quarters of the registers as accumulators. The others hold a row of B and an
// element of A.
constexpr int panel_rows = 6;
constexpr int panel_vectors = vector_registers / 8;
constexpr Index panel_width = panel_vectors * lanes;

// A(m, k) = data[m * row_stride + k * depth_stride]
struct StridedMatrix {
  const float* data;
  Index row_stride;
  Index depth_stride;

  Index get_row_offset(Index m) const { return m * row_stride; }
  Index get_column_offset(Index k) const { return k * depth_stride; }
  StridedMatrix slice_from(Index m, Index k) const {
    return {data + get_row_offset(m) + get_column_offset(k), row_stride, depth_stride};
  }
};

// A(m, k) = data[row_offsets[m] + depth_offsets[k]]
struct GatheredMatrix {
  const float* data;
  const Index* row_offsets;
  const Index* depth_offsets;

  Index get_row_offset(Index m) const { return row_offsets[m]; }
  Index get_column_offset(Index k) const { return depth_offsets[k]; }
  GatheredMatrix slice_from(Index m, Index k) const { return {data, row_offsets + m, depth_offsets + k}; }
};

// A depends on the column of C: A(m, k, n) = data[row_offsets[m] + depth_offsets[k] + n]. This is a depthwise
// convolution. B is read only within its bounds.
struct LanewiseMatrix : GatheredMatrix {};

// B[k, n] = data[n / panel_width * panel_stride + k * row_stride + n % panel_width]
struct PanelMatrix {
  const float* data;
  Index panel_stride;
  Index row_stride;
  bool is_paired = false;

  Index get_offset(Index k, Index n) const {
    return n / panel_width * panel_stride + k * row_stride + n % panel_width;
  }
  // `n` is a multiple of the panel width.
  PanelMatrix slice_from(Index k, Index n) const {
    return {data + get_offset(k, n), panel_stride, row_stride, is_paired};
  }
};

// Applied in declaration order. `addend` and `mask` have the layout of C.
struct Epilogue {
  const float* bias = nullptr;  // one per column
  const float* addend = nullptr;
  bool relu = false;
  const float* mask = nullptr;  // ReLU's gradient: the result is zero where mask <= 0

  bool is_enabled() const { return bias != nullptr || addend != nullptr || relu || mask != nullptr; }

  Epilogue slice_from(Index offset, Index column) const {
    const auto advance_pointer = [](const float* values, Index count) {
      return values != nullptr ? values + count : nullptr;
    };
    return {advance_pointer(bias, column), advance_pointer(addend, offset), relu,
            advance_pointer(mask, offset)};
  }
};

// C[m, n] = data[m * row_stride + n]
struct OutputMatrix {
  float* data;
  Index row_stride;
  Epilogue epilogue = {};
  bool accumulate = false;
  Prefetcher* prefetcher = nullptr;

  OutputMatrix slice_from(Index m, Index n) const {
    const Index offset = m * row_stride + n;
    return {data + offset, row_stride, epilogue.slice_from(offset, n), accumulate, prefetcher};
  }
};

// The number of terms between calls of `Prefetcher::advance`. They take about one memory latency.
constexpr Index prefetch_interval = 32;

struct GemmShape {
  Index row_count;
  Index column_count;
  Index depth;

  // Returns approximately how often the microkernel calls `Prefetcher::advance`.
  Index count_prefetch_steps() const {
    return ceil_div(row_count, panel_rows) * ceil_div(column_count, panel_width) *
           ceil_div(depth, prefetch_interval);
  }
};

// Runs the microkernel on every tile, one panel at a time, without cache blocking.
void gemm_tiles(const StridedMatrix& a, const PanelMatrix& b, const OutputMatrix& c, const GemmShape& shape);
void gemm_tiles(const GatheredMatrix& a, const PanelMatrix& b, const OutputMatrix& c, const GemmShape& shape);
void gemm_tiles(const LanewiseMatrix& a, const float* b, Index b_stride, const OutputMatrix& c,
                const GemmShape& shape);

}  // namespace fastnn::FASTNN_ISA
