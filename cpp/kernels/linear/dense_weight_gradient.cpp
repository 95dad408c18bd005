// weight = transpose(x) upstream;  bias = the column sums of upstream
//
// x is (rows, inputs), upstream is (rows, outputs) and weight is (inputs, outputs), all row-major. The flags
// "sparse" and the precision are those of dense.cpp. Gradients are not accumulated.
#include "gemm/tapered_grid.h"
#include "kernels/common/precision.h"
#include "kernels/linear/sparse_gemm.h"
#include "kernels/optimizer/update.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"
#include "simd/transpose.h"

namespace fastnn::FASTNN_ISA {
namespace {

// A split-K reduction proceeds in depth chunks that stay in L2.
constexpr Index depth_chunk_size = 128;

// Whether a gradient is wide, and a sum over so many rows that reading the operands outweighs the update.
bool is_operand_bound(const GemmShape& shape, bool is_split_k) {
  return !is_split_k && shape.depth >= 2 * block_depth && shape.column_count > block_columns;
}

// The transpose of x as the left GEMM operand: x in place, or a copy that all tasks share. With split-K, each
// task instead converts its depth chunks to bfloat16 pairs in scratch memory.
class TransposedLeftOperand {
 public:
  TransposedLeftOperand(Call& call, In x, const GemmShape& shape, bool is_paired, bool is_split_k)
      : x_(x), is_paired_(is_paired), depth_(shape.depth) {
    // Every column block reads all of x, and strided reads cost more than contiguous ones.
    if (is_operand_bound(shape, is_split_k) ||
        (shape.column_count > 2 * block_columns && x.row_count() >= copy_block_rows)) {
      strides_ = {round_up_to_odd_cache_lines(depth_), 1};
      offset_ = call.reserve_shared(checked_multiply(shape.row_count, strides_[0]));
      parallel_range_ =
          call.create_parallel_range(shape.row_count, static_cast<double>(depth_), cache_line_floats);
    } else if (is_paired && !is_split_k) {
      strides_ = {1, shape.row_count};
      offset_ = call.reserve_shared(checked_multiply(shape.row_count, depth_));
      parallel_range_ =
          call.create_parallel_range(depth_, 10 + 4.0 * static_cast<double>(shape.row_count) / lanes);
    } else if (is_paired) {
      call.reserve_scratch(gemm_scratch_size + depth_chunk_size * shape.row_count);
    }
  }

  void prepare_shared_copy(Context& context) const {
    if (offset_ < 0) {
      return;
    }
    float* const shared_copy = context.shared + offset_;
    parallel_range_.run(context, [&](Range range, float*) {
      if (strides_[0] > 1) {
        transpose_columns(range, shared_copy);
      } else {
        interleave_rows(range, {0, x_.column_count()}, shared_copy + range.begin * x_.column_count());
      }
    });
  }

  StridedMatrix get_block(const Context& context, Range rows, Range depths, float* scratch) const {
    if (offset_ >= 0) {
      return StridedMatrix{context.shared + offset_, strides_[0], strides_[1]}.slice_from(rows.begin,
                                                                                          depths.begin);
    }
    if (!is_paired_) {
      return StridedMatrix{x_.data(), 1, x_.column_count()}.slice_from(rows.begin, depths.begin);
    }
    interleave_rows(depths, rows, scratch + gemm_scratch_size);
    return {scratch + gemm_scratch_size, 1, rows.size()};
  }

 private:
  static constexpr Index copy_block_rows = 64;  // rows of the copy that are written together

  void interleave_rows(Range pairs, Range columns, float* destination) const {
    const Index stride = x_.column_count();
    const Index row_count = x_.row_count();
    for (Index row = 2 * pairs.begin; row < 2 * pairs.end; row += 2, destination += columns.size()) {
      const float* source = x_.data() + row * stride + columns.begin;
      interleave_pairs(source, row + 1 < row_count ? source + stride : nullptr, columns.size(), destination);
    }
  }

  void transpose_columns(Range columns, float* shared_copy) const {
    for (Index column = columns.begin; column < columns.end; column += copy_block_rows) {
      const Index count = std::min(copy_block_rows, columns.end - column);
      float* const destination = shared_copy + column * strides_[0];
      if (!is_paired_) {
        transpose(x_.data() + column, x_.column_count(), destination, strides_[0], depth_, count);
        continue;
      }
      alignas(64) std::array<float, cache_line_floats * copy_block_rows> pairs;
      for (Index first = 0; first < depth_; first += cache_line_floats) {
        const Range depths{first, std::min(first + cache_line_floats, depth_)};
        interleave_rows(depths, {column, column + count}, pairs.data());
        transpose(pairs.data(), count, destination + first, strides_[0], depths.size(), count);
      }
    }
  }

  In x_;
  bool is_paired_;
  Index depth_;
  Index offset_ = -1;  // of the shared copy, or -1 if there is none
  std::array<Index, 2> strides_{};
  ParallelRange parallel_range_;
};

// A large gradient is partitioned by rows and columns, and each strip is passed to the sink while in cache. A
// small gradient over many input rows is also partitioned along the reduction (split-K).
class DenseWeightGradient {
 public:
  explicit DenseWeightGradient(Call& call)
      : x_(call.input("x")),
        upstream_(call.input("upstream")),
        is_paired_(uses_bfloat16(call)),
        gemm_shape_{x_.column_count(), upstream_.column_count(),
                    get_stored_depth(x_.row_count(), is_paired_)},
        weight_size_(checked_multiply(gemm_shape_.row_count, gemm_shape_.column_count)),
        weight_(call, "weight", weight_size_),
        bias_(call, "bias", gemm_shape_.column_count),
        parts_(gemm_shape_.depth, count_parts()),
        left_(call, x_, gemm_shape_, is_paired_, is_split_k()),
        weight_parts_(call, is_split_k() ? weight_ : GradientSink(), weight_size_, parts_.chunk_count()),
        bias_parts_(call, is_split_k() ? bias_ : GradientSink(), gemm_shape_.column_count,
                    parts_.chunk_count()),
        thread_count_(call.request_threads(estimate_gemm_cycles(gemm_shape_) +
                                           weight_.cycles_per_item() * static_cast<double>(weight_size_))),
        tasks_(create_grid(), gemm_shape_.depth,
               is_operand_bound(gemm_shape_, is_split_k()) ? thread_count_ : 1),
        sparse_(call, gemm_shape_, thread_count_),
        bias_columns_(call.create_parallel_range(gemm_shape_.column_count,
                                                 static_cast<double>(gemm_shape_.depth) / lanes,
                                                 4 * cache_line_floats)) {
    call.require(upstream_.row_count() == x_.row_count(), "'upstream' has ", upstream_.row_count(),
                 " rows, expected ", x_.row_count(), " to match 'x'");
    validate_sink(call, static_cast<bool>(weight_), "weight");
    call.reserve_scratch(get_consumer_scratch_size(
        {tasks_.get_task(0).rows.size(), gemm_shape_.column_count, gemm_shape_.depth}));
    call.reserve_scratch(gemm_shape_.column_count);
    call.requirements.flops =
        count_gemm_flops({gemm_shape_.row_count, gemm_shape_.column_count, x_.row_count()});
  }

  void operator()(Context& context) const {
    if (!is_split_k() && sparse_.run(context, {x_.data(), 1, gemm_shape_.row_count}, slice_upstream(0, 0),
                                     SinkConsumer(weight_, context, 0, gemm_shape_.column_count))) {
      bias_columns_.run(
          context, [&](Range columns, float* scratch) { apply_bias_gradient(context, columns, scratch); });
      return;
    }
    left_.prepare_shared_copy(context);
    context.team.parallel_for(parts_.chunk_count() * tasks_.task_count(), thread_count_,
                              [&](Index task, float* scratch) {
                                const auto [rows, columns] = tasks_.get_task(task % tasks_.task_count());
                                run_block(context, task / tasks_.task_count(), rows, columns, scratch);
                              });
    weight_parts_.reduce_parts(context);
    bias_parts_.reduce_parts(context);
  }

 private:
  struct SinkConsumer final : StripConsumer {
    const GradientSink& sink;
    Context& context;
    Index origin;
    Index stride;

    SinkConsumer(const GradientSink& sink, Context& context, Index origin, Index stride)
        : sink(sink), context(context), origin(origin), stride(stride) {}

    GradientSink::Block create_block(Range rows, Range columns, const float* strip, Index row_stride) const {
      return {strip, origin + rows.begin * stride + columns.begin, columns.size(), rows.size(), row_stride,
              stride};
    }

    void add_prefetch_regions(Range rows, Range columns, Prefetcher& prefetcher) const override {
      sink.add_prefetch_regions(create_block(rows, columns, nullptr, 0), prefetcher);
    }

    void consume(Range rows, Range columns, const float* strip, Index row_stride) const override {
      sink.apply_gradient(context, create_block(rows, columns, strip, row_stride));
    }
  };

  bool is_split_k() const { return parts_.chunk_count() > 1; }

  TaskGrid create_grid() const {
    const auto thread_count = static_cast<int>(ceil_div(thread_count_, parts_.chunk_count()));
    return is_operand_bound(gemm_shape_, is_split_k())
               ? TaskGrid(gemm_shape_, thread_count)
               : TaskGrid::create_row_partitioned(gemm_shape_, thread_count);
  }

  Index count_parts() const {
    // Above this size, rows and columns provide enough tasks.
    constexpr Index max_split_k_size = Index{128} * 1024;
    return weight_size_ > max_split_k_size
               ? 1
               : PartialSums::choose_part_count(
                     weight_size_, ceil_div(x_.row_count(), block_depth),
                     estimate_gemm_cycles({gemm_shape_.row_count, gemm_shape_.column_count, x_.row_count()}));
  }

  UnpackedMatrix slice_upstream(Index depth, Index column) const {
    return UnpackedMatrix{upstream_.data(), gemm_shape_.column_count, 1}
        .view_as_pairs(is_paired_, x_.row_count())
        .slice_from(depth, column);
  }

  void run_block(Context& context, Index part, Range rows, Range columns, float* scratch) const {
    if (is_split_k()) {
      accumulate_part(context, part, rows, columns, scratch);
      return;
    }
    gemm(left_.get_block(context, rows, parts_[0], scratch), slice_upstream(0, columns.begin),
         SinkConsumer(weight_, context, rows.begin * gemm_shape_.column_count + columns.begin,
                      gemm_shape_.column_count),
         {rows.size(), columns.size(), gemm_shape_.depth}, scratch);
    if (rows.begin == 0) {
      apply_bias_gradient(context, columns, scratch);
    }
  }

  // The bias is computed first: it reads upstream sequentially, which loads it into the cache.
  void accumulate_part(const Context& context, Index part, Range rows, Range columns, float* scratch) const {
    // Measured: rows this short map to enough cache sets to be read in place.
    const bool is_narrow = !is_paired_ && gemm_shape_.row_count < 128 && gemm_shape_.column_count < 256 &&
                           gemm_shape_.column_count % lanes == 0;
    const Range depths = parts_[part];
    OutputMatrix sums =
        OutputMatrix{weight_parts_.get_part(context, part), gemm_shape_.column_count}.slice_from(
            rows.begin, columns.begin);
    for (Index first = depths.begin; first < depths.end; first += depth_chunk_size, sums.accumulate = true) {
      const GemmShape chunk_shape{rows.size(), columns.size(),
                                  std::min(depth_chunk_size, depths.end - first)};
      const UnpackedMatrix upstream = slice_upstream(first, columns.begin);
      if (bias_ && rows.begin == 0) {
        const Index count =
            is_paired_ ? std::min(2 * chunk_shape.depth, upstream.unpaired_row_count) : chunk_shape.depth;
        sum_columns(upstream.data, upstream.row_stride, count, chunk_shape.column_count,
                    bias_parts_.get_part(context, part) + columns.begin, sums.accumulate);
      }
      const StridedMatrix a = left_.get_block(context, rows, {first, first + chunk_shape.depth}, scratch);
      if (is_narrow) {
        gemm_tiles(a, {upstream.data, panel_width, upstream.row_stride}, sums, chunk_shape);
      } else {
        gemm(a, upstream, sums, chunk_shape, scratch);
      }
    }
  }

  void apply_bias_gradient(Context& context, Range columns, float* sums) const {
    if (bias_) {
      sum_columns(upstream_.data() + columns.begin, gemm_shape_.column_count, x_.row_count(), columns.size(),
                  sums, false);
      bias_.apply_gradient(context, {sums, columns.begin, columns.size()});
    }
  }

  In x_;
  In upstream_;
  bool is_paired_;
  GemmShape gemm_shape_;
  Index weight_size_;
  GradientSink weight_;
  GradientSink bias_;
  Partition parts_;
  TransposedLeftOperand left_;
  PartialSums weight_parts_;
  PartialSums bias_parts_;
  int thread_count_;
  TaperedGrid tasks_;
  SparseGemm sparse_;
  ParallelRange bias_columns_;
};

}  // namespace

void add_dense_weight_kernels(Registry& registry) {
  registry["dense_weight_gradient"] = create_kernel<DenseWeightGradient>;
}

}  // namespace fastnn::FASTNN_ISA
