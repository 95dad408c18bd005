#include "kernels/attention/head_matrix.h"

#include "simd/bfloat16.h"
#include "simd/math.h"

namespace fastnn::FASTNN_ISA {
namespace {

// An outlier is NaN, or so large that it may be infinite in bfloat16. Its product with zero would be NaN.
FASTNN_INLINE Mask is_below_outlier_limit(Vector x) { return xsimd::abs(x) < Vector(3e38F); }

FASTNN_INLINE Vector zero_outliers(Vector x) {
  return xsimd::select(is_below_outlier_limit(x), x, Vector(0.0F));
}

// Rounds `weights`, which has a row stride or a depth stride of 1, to pairs along its depth.
StridedMatrix pair_attention_weights(const StridedMatrix& weights, Index row_count, Index depth,
                                     float* destination) {
  if (weights.depth_stride == 1) {
    return pair_rows(weights, row_count, depth, destination);
  }
  const Index stride = round_up(row_count, lanes);
  for (Index k = 0; k < depth; k += 2) {
    const float* first = weights.data + k * weights.depth_stride;
    interleave_pairs(first, k + 1 < depth ? first + weights.depth_stride : nullptr, stride,
                     destination + k / 2 * stride);
  }
  return {destination, 1, stride};
}

}  // namespace

HeadMatrix::HeadMatrix(ScratchAllocator& allocator, Index max_row_count, Index column_count, bool is_paired,
                       int roles)
    : column_count_(column_count),
      stride_(get_head_matrix_stride(column_count)),
      is_paired_(is_paired),
      roles_(roles),
      rows_(allocator.allocate_floats(checked_multiply(round_up(max_row_count, lanes), stride_))),
      left_{rows_, stride_, 1} {
  if ((roles & left) != 0 && is_paired) {
    paired_left_ = allocator.allocate_floats(max_row_count * get_paired_stride(column_count));
  }
  if ((roles & right) != 0) {
    right_ = allocator.allocate_floats(get_stored_depth(max_row_count, is_paired) * stride_);
  }
  if ((roles & transposed) != 0) {
    const Index depth = column_count;
    transposed_layout_ = PackedLayout::create(depth, max_row_count, is_paired);
    transposed_ = allocator.allocate_floats(transposed_layout_.size());
  }
}

void HeadMatrix::load_rows(const float* source, Index source_stride, Index row_count, float factor,
                           const float* row_factors) {
  float* const rows = rows_;
  const Index stride = stride_;
  const Index column_count = column_count_;
  Mask is_ordinary(true);
  const auto copy_rows = [&](const auto& inspect_values) FASTNN_INLINE_LAMBDA {
    for_each_row_vector(row_count, column_count, [&](Index row) FASTNN_INLINE_LAMBDA {
      const Vector multiplier(row_factors != nullptr ? row_factors[row] : factor);
      return [=](Index column, auto access) FASTNN_INLINE_LAMBDA {
        const Vector values = access.load(source + row * source_stride + column) * multiplier;
        inspect_values(values);
        FullAccess::store(rows + row * stride + column, values);
      };
    });
  };
  if ((roles_ & right) != 0) {
    copy_rows([&](Vector values)
                  FASTNN_INLINE_LAMBDA { is_ordinary = is_ordinary & is_below_outlier_limit(values); });
  } else {
    copy_rows([](Vector) FASTNN_INLINE_LAMBDA {});
  }
  has_outliers_ = !xsimd::all(is_ordinary);
  if (paired_left_ != nullptr) {
    left_ = pair_rows({rows, stride, 1}, row_count, column_count, paired_left_);
  }
  if ((roles_ & right) != 0 && (is_paired_ || has_outliers_)) {
    prepare_right_operand(row_count);
  }
  if ((roles_ & transposed) != 0) {
    const Index padded_count = round_up(row_count, lanes);
    zero_floats(rows + row_count * stride, (padded_count - row_count) * stride);
    pack_panels(UnpackedMatrix{rows, 1, stride}.view_as_pairs(is_paired_, column_count), transposed_layout_,
                transposed_, {0, transposed_layout_.depth}, {0, padded_count});
  }
}

void HeadMatrix::prepare_right_operand(Index row_count) {
  const auto load_values = [&](Index row, Index column) FASTNN_INLINE_LAMBDA {
    return row < row_count ? zero_outliers(FullAccess::load(rows_ + row * stride_ + column)) : Vector(0.0F);
  };
  for (Index k = 0; k < get_stored_depth(row_count, is_paired_); ++k) {
    for (Index column = 0; column < column_count_; column += lanes) {
      FullAccess::store(right_ + k * stride_ + column,
                        is_paired_ ? pair_lanes(load_values(2 * k, column), load_values(2 * k + 1, column))
                                   : load_values(k, column));
    }
  }
}

void HeadMatrix::sum_weighted_rows(const StridedMatrix& weights, Index output_count, Range rows,
                                   const OutputMatrix& c, float* pair_buffer) const {
  const float* data = is_paired_ || has_outliers_ ? right_ : rows_;
  gemm_tiles(is_paired_ ? pair_attention_weights(weights, output_count, rows.size(), pair_buffer) : weights,
             {data + get_stored_depth(rows.begin, is_paired_) * stride_, panel_width, stride_, is_paired_}, c,
             {output_count, column_count_, get_stored_depth(rows.size(), is_paired_)});
  if (has_outliers_) {
    add_outlier_terms(weights, output_count, rows, c);
  }
}

void HeadMatrix::add_outlier_terms(const StridedMatrix& weights, Index output_count, Range rows,
                                   const OutputMatrix& c) const {
  for (Index k = 0; k < rows.size(); ++k) {
    for_each_vector(column_count_, [&](Index column, auto access) {
      const Vector values = access.load(rows_ + (rows.begin + k) * stride_ + column);
      const Mask is_ordinary = is_below_outlier_limit(values);
      for (Index m = 0; m < output_count && !xsimd::all(is_ordinary); ++m) {
        if (const float weight = *weights.slice_from(m, k).data; weight != 0) {
          float* destination = c.data + m * c.row_stride + column;
          const Vector sum = access.load(destination);
          access.store(destination, xsimd::select(is_ordinary, sum, xsimd::fma(Vector(weight), values, sum)));
        }
      }
    });
  }
}

}  // namespace fastnn::FASTNN_ISA
