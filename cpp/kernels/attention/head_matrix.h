// A contiguous copy of consecutive positions of one head, in the forms that the microkernel reads.
//
// In its tensor, a head's rows are a multiple of 512 bytes apart in most models, and would use a quarter of
// the cache's sets.
#pragma once

#include "gemm/pack.h"

namespace fastnn::FASTNN_ISA {

// Divides a thread's scratch memory into buffers. Without memory, it only adds up their sizes.
class ScratchAllocator {
 public:
  explicit ScratchAllocator(float* memory = nullptr) : memory_(memory) {}

  float* allocate_floats(Index count) {
    const Index offset = size_;
    size_ += round_up(count, cache_line_floats);
    return memory_ != nullptr ? memory_ + offset : nullptr;
  }
  Index size() const { return size_; }

 private:
  float* memory_;
  Index size_ = 0;
};

// A stride of a multiple of four cache lines would put one panel in a quarter of the cache's sets.
constexpr Index get_head_matrix_stride(Index column_count) {
  const Index stride = round_up(column_count, lanes);
  return stride % (4 * cache_line_floats) == 0 ? stride + cache_line_floats : stride;
}

// For each row, calls create_body(row)(column, access) for each of its vectors. A row is a few vectors, so
// its loop would cost more than its body if the most common counts were not unrolled.
template <class CreateBody>
FASTNN_INLINE void for_each_row_vector(Index row_count, Index column_count, const CreateBody& create_body) {
  const auto visit_rows = [&](auto count) FASTNN_INLINE_LAMBDA {
    for (Index row = 0; row < row_count; ++row) {
      for_each_vector(count, create_body(row));
    }
  };
  if (column_count == 32) {
    visit_rows(std::integral_constant<Index, 32>());
  } else if (column_count == 64) {
    visit_rows(std::integral_constant<Index, 64>());
  } else {
    visit_rows(column_count);
  }
}

class HeadMatrix {
 public:
  // The GEMM operand that the matrix is.
  enum Role : std::uint8_t {
    left = 1,        // A, of which each row is a position
    right = 2,       // B, of which each row is a position
    transposed = 4,  // B, of which each column is a position
  };

  // `roles` is a union of `Role` flags.
  HeadMatrix(ScratchAllocator& allocator, Index max_row_count, Index column_count, bool is_paired, int roles);

  // Copies `row_count` rows, each multiplied by `factor`, or by its element of `row_factors` if that is set.
  void load_rows(const float* source, Index source_stride, Index row_count, float factor = 1,
                 const float* row_factors = nullptr);

  // C[m, n] = this[first_row + m] . other[first_column + n]. `other` has the role `transposed`, and its
  // columns are padded with zeros to a multiple of `lanes`.
  void multiply_by_transposed(Range rows, const HeadMatrix& other, Range columns,
                              const OutputMatrix& c) const {
    const PanelMatrix panels = other.transposed_layout_.view_panels(other.transposed_);
    gemm_tiles(left_.slice_from(rows.begin, 0), panels.slice_from(0, columns.begin), c,
               {rows.size(), round_up(columns.size(), lanes), get_stored_depth(column_count_, is_paired_)});
  }

  // C[m] (+)= the sum over k of weights(m, k) * this[rows.begin + k], for m < `output_count`. A zero weight
  // contributes nothing, even to a row that is not finite. `rows` begins at an even index. In bfloat16,
  // `pair_buffer` receives the rounded weights.
  void sum_weighted_rows(const StridedMatrix& weights, Index output_count, Range rows, const OutputMatrix& c,
                         float* pair_buffer) const;

 private:
  void prepare_right_operand(Index row_count);
  void add_outlier_terms(const StridedMatrix& weights, Index output_count, Range rows,
                         const OutputMatrix& c) const;

  Index column_count_;
  Index stride_;
  bool is_paired_;
  int roles_;
  bool has_outliers_ = false;
  float* rows_;
  float* paired_left_ = nullptr;
  float* right_ = nullptr;  // with zeros in place of outliers; used only if it differs from `rows_`
  float* transposed_ = nullptr;
  StridedMatrix left_;
  PackedLayout transposed_layout_{};
};

}  // namespace fastnn::FASTNN_ISA
