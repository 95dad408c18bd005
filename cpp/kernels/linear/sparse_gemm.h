// C = A B, skipping the zeros of A, such as those produced by ReLU. Shapes and layouts are those of gemm.h.
//
// Each row of A is compressed, and each nonzero value is multiplied by its row of a panel of B in L1. That
// takes one load per FMA, so it is profitable only at low density. The remaining terms are added in the usual
// order: for finite B, the result is bit-identical to the dense GEMM's.
#pragma once

#include "core/kernel.h"
#include "gemm/gemm.h"

namespace fastnn::FASTNN_ISA {

class SparseGemm {
 public:
  // Is disabled unless `call` has the flag "sparse" and `shape` is large enough.
  SparseGemm(Call& call, const GemmShape& shape, int thread_count);

  // Passes A B to `consumer` and returns true, or returns false if A is too dense. A is contiguous in
  // row-major or column-major order.
  bool run(Context& context, const StridedMatrix& a, const RightOperand& b,
           const StripConsumer& consumer) const;

 private:
  struct CompressedBlock;

  void run_one_row(Context& context, const float* a, const PanelMatrix& b,
                   const StripConsumer& consumer) const;
  bool is_profitable(const float* a) const;
  CompressedBlock get_compressed_block(const Context& context, Index group, Index block) const;
  static void compress_block(const StridedMatrix& a, Range rows, Range depths,
                             const CompressedBlock& compressed, float* scratch);
  void run_panel(const Context& context, Index group, Range columns, const RightOperand& b,
                 const StripConsumer& consumer, float* scratch) const;

  GemmShape gemm_shape_;
  int thread_count_;
  bool is_enabled_;
  bool supports_multiple_rows_;  // `shape` is large enough
  Partition row_groups_;         // of rows
  Partition depth_blocks_;       // of depth
  Index compressed_block_size_ = 0;
  Index offset_ = 0;
};

}  // namespace fastnn::FASTNN_ISA
