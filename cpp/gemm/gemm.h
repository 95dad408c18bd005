// Single-threaded, cache-blocked GEMM: C (rows, columns) = epilogue(A (rows, depth) B (depth, columns)).
//
// A block of B stays in L2 while it is multiplied by each strip of A. A strip is reread from L1 for each
// panel, so A needs no packing unless it is transposed. C is written in row-major order.
#pragma once

#include <variant>

#include "gemm/pack.h"

namespace fastnn::FASTNN_ISA {

// A block of B takes 256 KB, half of the smallest L2 in current cores. It may be deeper and narrower.
constexpr Index block_depth = 256;
constexpr Index block_columns = 256;
// A multiple of both tile heights, 6 and 8. A strip takes 24 KB at `block_depth`.
constexpr Index strip_rows = 24;

// The scratch floats that `gemm` needs.
constexpr Index gemm_scratch_size = (block_depth + 1) * block_columns + block_depth * strip_rows;

// The right operand: either prepacked, or packed one block at a time.
using RightOperand = std::variant<PanelMatrix, UnpackedMatrix>;

RightOperand slice_right_operand(const RightOperand& b, Index k, Index n);

// Receives each strip of C as soon as it is complete, while it is still in cache.
class StripConsumer {
 public:
  // Adds the memory that `consume` will access to `prefetcher`.
  virtual void add_prefetch_regions(Range rows, Range columns, Prefetcher& prefetcher) const = 0;
  virtual void consume(Range rows, Range columns, const float* strip, Index row_stride) const = 0;

 protected:
  ~StripConsumer() = default;
};

// C = epilogue(A B)
void gemm(const StridedMatrix& a, const RightOperand& b, const OutputMatrix& c, const GemmShape& shape,
          float* scratch);
void gemm(const GatheredMatrix& a, const RightOperand& b, const OutputMatrix& c, const GemmShape& shape,
          float* scratch);

// Like `gemm`, for a B that is reused soon enough to be in cache. Prefetching it slows an LSTM of 256 by 7%.
void gemm_cached(const StridedMatrix& a, const RightOperand& b, const OutputMatrix& c, const GemmShape& shape,
                 float* scratch);

// Also passes each complete strip of C to `consumer`.
void gemm(const StridedMatrix& a, const RightOperand& b, const OutputMatrix& c, const StripConsumer& consumer,
          const GemmShape& shape, float* scratch);

// Passes A B to `consumer` instead of storing it. `scratch` holds `get_consumer_scratch_size` floats.
void gemm(const StridedMatrix& a, const RightOperand& b, const StripConsumer& consumer,
          const GemmShape& shape, float* scratch);
Index get_consumer_scratch_size(const GemmShape& shape);

// Returns single-core cycles, which are compared with the overhead of parallelization.
constexpr double estimate_gemm_cycles(const GemmShape& shape) {
  // Below 4 rows, loading B takes longer than the arithmetic.
  return static_cast<double>(std::max<Index>(shape.row_count, 4)) * static_cast<double>(shape.depth) *
         static_cast<double>(ceil_div(shape.column_count, lanes)) / 2;
}

constexpr double count_gemm_flops(const GemmShape& shape) {
  return 2.0 * static_cast<double>(shape.row_count) * static_cast<double>(shape.column_count) *
         static_cast<double>(shape.depth);
}

// A partition of a GEMM's output into tasks for `thread_count` threads.
class TaskGrid {
 public:
  TaskGrid() = default;
  explicit TaskGrid(const GemmShape& shape) : rows_(shape.row_count, 1), columns_(shape.column_count, 1) {}
  TaskGrid(const GemmShape& shape, int thread_count);
  // Assigns complete rows to each thread, if there are enough. This avoids false sharing in an output that is
  // updated in place at every step: a core prefetches past its columns, into cache lines that another writes.
  static TaskGrid create_row_partitioned(const GemmShape& shape, int thread_count);

  Index task_count() const { return rows_.chunk_count() * columns_.chunk_count(); }
  bool has_shared_rows() const { return columns_.chunk_count() > 1; }
  Range get_row_range(Index task) const {
    return rows_[is_row_major_ ? task / columns_.chunk_count() : task % rows_.chunk_count()];
  }
  Range get_column_range(Index task) const {
    return columns_[is_row_major_ ? task % columns_.chunk_count() : task / rows_.chunk_count()];
  }

 private:
  Partition rows_;
  Partition columns_;
  // Consecutive tasks share their rows or their columns, whichever keeps the larger operand in one cache.
  bool is_row_major_ = false;
};

}  // namespace fastnn::FASTNN_ISA
