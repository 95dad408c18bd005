// y = epilogue(x W)
//
// x is (..., inputs), y is (..., outputs), and W is (inputs, outputs) or its transpose, all row-major. The
// input gradient is the same kernel with "transposed" inverted. Gradients are not accumulated. The flag
// "sparse" indicates that many elements of x may be zero, and precision.h describes bfloat16.
#include "gemm/tapered_grid.h"
#include "kernels/common/epilogue.h"
#include "kernels/common/precision.h"
#include "kernels/linear/dense_stages.h"
#include "kernels/linear/sparse_gemm.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

UnpackedMatrix view_weight_matrix(const float* data, Index depth, Index column_count, bool is_transposed,
                                  bool is_paired) {
  return (is_transposed ? UnpackedMatrix{data, 1, depth} : UnpackedMatrix{data, column_count, 1})
      .view_as_pairs(is_paired, depth);
}

Kernel create_pack_matrix_kernel(Call& call) {
  const In weight = call.input("weight");
  const bool is_transposed = call.get_flag("transposed");
  const Index depth = is_transposed ? weight.column_count() : weight.row_count();
  const PackedLayout packed_layout = PackedLayout::create(depth, weight.size() / depth, uses_bfloat16(call));
  const Out packed = get_packed_output(call, packed_layout.size(), packed_layout.is_paired);
  const ParallelRange parallel_range = call.create_parallel_range(
      packed_layout.column_count, 0.5 * static_cast<double>(packed_layout.depth), panel_width);
  return [=](Context& context) {
    const UnpackedMatrix matrix = view_weight_matrix(weight.data(), depth, packed_layout.column_count,
                                                     is_transposed, packed_layout.is_paired);
    parallel_range.run(context, [&](Range columns, float*) {
      pack_panels(matrix.slice_from(0, columns.begin), packed_layout, packed.data(), {0, packed_layout.depth},
                  columns);
    });
  };
}

class OutputConsumer final : public StripConsumer {
 public:
  explicit OutputConsumer(const OutputMatrix& output) : output_(output) {}

  void add_prefetch_regions(Range rows, Range columns, Prefetcher& prefetcher) const override {
    const OutputMatrix output_block = output_.slice_from(rows.begin, columns.begin);
    for (const float* data : {output_block.epilogue.addend, output_block.epilogue.mask}) {
      prefetcher.add_region(data, columns.size(), rows.size(), output_block.row_stride);
    }
    prefetcher.add_region(output_block.data, columns.size(), rows.size(), output_block.row_stride);
  }

  void consume(Range rows, Range columns, const float* strip, Index row_stride) const override {
    const OutputMatrix output_block = output_.slice_from(rows.begin, columns.begin);
    for (Index row = 0; row < rows.size(); ++row) {
      store_row(output_block.epilogue, strip + row * row_stride, columns.size(), output_block.data,
                row * output_block.row_stride);
    }
  }

 private:
  OutputMatrix output_;
};

// The left GEMM operand: x in place, or a copy in bfloat16 pairs. Each task converts its rows into scratch
// memory, unless several tasks read the same rows, in which case the copy is shared.
class DenseLeftOperand {
 public:
  DenseLeftOperand(Call& call, In x, bool is_paired, const TaskGrid& grid)
      : x_(x), stride_(is_paired ? get_paired_stride(x.column_count()) : 0) {
    if (is_paired && grid.has_shared_rows()) {
      offset_ = call.reserve_shared(checked_multiply(x.row_count(), stride_));
      parallel_range_ =
          call.create_parallel_range(x.row_count(), 10 + 2.0 * static_cast<double>(x.column_count()) / lanes);
    } else {
      call.reserve_scratch(gemm_scratch_size + checked_multiply(grid.get_row_range(0).size(), stride_));
    }
  }

  void prepare_shared_copy(Context& context) const {
    if (offset_ >= 0) {
      parallel_range_.run(context, [&](Range rows, float*) {
        convert_rows(rows, context.shared + offset_ + rows.begin * stride_);
      });
    }
  }

  StridedMatrix get_rows(const Context& context, Range rows, float* scratch) const {
    if (stride_ == 0) {
      return view_rows(rows);
    }
    if (offset_ >= 0) {
      return StridedMatrix{context.shared + offset_, stride_, 1}.slice_from(rows.begin, 0);
    }
    return convert_rows(rows, scratch + gemm_scratch_size);
  }

 private:
  StridedMatrix view_rows(Range rows) const {
    return StridedMatrix{x_.data(), x_.column_count(), 1}.slice_from(rows.begin, 0);
  }
  StridedMatrix convert_rows(Range rows, float* destination) const {
    return pair_rows(view_rows(rows), rows.size(), x_.column_count(), destination);
  }

  In x_;
  Index stride_;
  Index offset_ = -1;  // of the shared copy, or -1 if there is none
  ParallelRange parallel_range_;
};

struct NoStage {
  NoStage(const Call& /*call*/, Out /*y*/) {}
};

// Reads either "weight", or "packed" from the kernel "pack_matrix". `Stage` is one of dense_stages.h.
template <class Stage>
Kernel create_dense_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y");
  const PackedLayout packed_layout =
      PackedLayout::create(x.column_count(), y.column_count(), uses_bfloat16(call));
  const GemmShape shape{x.row_count(), y.column_count(), packed_layout.depth};
  call.require(y.row_count() == shape.row_count, "'y' has ", y.row_count(), " rows, expected ",
               shape.row_count, " to match 'x'");
  const In packed =
      call.has_input("packed") ? get_packed_input(call, packed_layout.size(), packed_layout.is_paired) : In();
  const In weight =
      packed ? In() : call.input("weight", checked_multiply(x.column_count(), y.column_count()));
  const bool is_transposed = call.get_flag("transposed");
  const EpilogueOperands epilogue(call, y.size(), shape.column_count);
  const Stage stage(call, y);
  constexpr bool has_stage = !std::is_same_v<Stage, NoStage>;
  call.require(!has_stage || !call.has_attribute("sparse"),
               "unexpected attribute 'sparse', which a fused stage excludes");
  const int thread_count = call.request_threads(estimate_gemm_cycles(shape));
  const TaskGrid grid(shape, thread_count);
  const DenseLeftOperand left(call, x, packed_layout.is_paired, grid);
  // In bfloat16, each part of a task would convert the same rows again.
  const TaperedGrid tasks(grid, shape.depth, packed_layout.is_paired ? 1 : thread_count);
  const SparseGemm sparse(call, shape, thread_count);
  call.reserve_scratch(gemm_scratch_size);
  call.requirements.flops = count_gemm_flops({shape.row_count, shape.column_count, x.column_count()});

  return [=](Context& context) {
    const RightOperand b = packed ? RightOperand(packed_layout.view_panels(packed.data()))
                                  : view_weight_matrix(weight.data(), x.column_count(), shape.column_count,
                                                       is_transposed, packed_layout.is_paired);
    const OutputMatrix c{y.data(), shape.column_count, epilogue.get_epilogue()};
    if (sparse.run(context, {x.data(), shape.depth, 1}, b, OutputConsumer(c))) {
      return;
    }
    left.prepare_shared_copy(context);
    context.team.parallel_for(tasks.task_count(), thread_count, [&](Index task, float* scratch) {
      const GemmTask block = tasks.get_task(task);
      const Range rows = block.rows;
      const Range columns = block.columns;
      const auto run_gemm = [&](const auto&... consumer) {
        gemm(left.get_rows(context, rows, scratch), slice_right_operand(b, 0, columns.begin),
             c.slice_from(rows.begin, columns.begin), consumer..., {rows.size(), columns.size(), shape.depth},
             scratch);
      };
      if constexpr (has_stage) {
        run_gemm(StageConsumer<Stage>(stage, context, {rows, columns, shape.column_count}));
      } else {
        run_gemm();
      }
    });
  };
}

}  // namespace

void add_dense_kernels(Registry& registry) {
  registry["pack_matrix"] = create_pack_matrix_kernel;
  registry["dense"] = create_dense_kernel<NoStage>;
  registry["dense_activation"] = create_dense_kernel<ActivationStage>;
  registry["dense_product"] = create_dense_kernel<ProductStage>;
  registry["dense_dropout"] = create_dense_kernel<ResidualDropoutStage>;
}

}  // namespace fastnn::FASTNN_ISA
