// y[b] = left[b] right[b]
//
// left is (matrices, rows, depth), right is (matrices, depth, columns) and y is (matrices, rows, columns),
// all row-major. The flags "left_transposed" and "right_transposed" indicate that an operand is stored
// transposed, which covers both gradients. y is overwritten.
#include "gemm/gemm.h"
#include "kernels/common/axes.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

// y[b, r] = the dot product of left[b, r] and right[b]. A GEMM would use one lane of each vector.
Kernel create_matrix_vector_kernel(Call& call, In left, In right, Out y, const GemmShape& shape) {
  const ParallelRange parallel_range =
      call.create_parallel_range(y.size(), 8 + 2.0 * static_cast<double>(shape.depth) / lanes);
  return [=, axes = Axes(y.shape()[0], shape.row_count, 1)](Context& context) {
    parallel_range.run(context, [&](Range all_rows, float*) {
      axes.for_each_segment(all_rows, [&](Index matrix, Range rows) {
        const Index first = axes.get_start(matrix);
        for (Index row = first + rows.begin; row < first + rows.end; ++row) {
          y.data()[row] =
              dot_product(left.data() + row * shape.depth, right.data() + matrix * shape.depth, shape.depth);
        }
      });
    });
  };
}

Kernel create_matmul_kernel(Call& call) {
  const Out y = call.output("y");
  call.require(y.shape().size() == 3, "'y' has shape ", y.shape(), ", expected (matrices, rows, columns)");
  const Index matrix_count = y.shape()[0];
  const In left = call.input("left");
  const GemmShape shape{y.shape()[1], y.shape()[2], left.size() / y.row_count()};
  call.require(shape.depth * y.row_count() == left.size(), "'left' has ", left.size(),
               " elements, expected a multiple of the ", y.row_count(), " rows of 'y'");
  const In right = call.input("right", checked_multiply(matrix_count * shape.column_count, shape.depth));
  const bool left_transposed = call.get_flag("left_transposed");
  const bool right_transposed = call.get_flag("right_transposed");
  call.requirements.flops = count_gemm_flops(shape) * static_cast<double>(matrix_count);
  if (shape.column_count == 1 && right_transposed && !left_transposed) {
    return create_matrix_vector_kernel(call, left, right, y, shape);
  }
  const double cycles = 200 + estimate_gemm_cycles(shape);
  const int thread_count = call.request_threads(cycles * static_cast<double>(matrix_count));
  const TaskGrid grid(shape, static_cast<int>(ceil_div(thread_count, matrix_count)));
  const ParallelRange parallel_range = call.create_parallel_range(
      matrix_count * grid.task_count(), cycles / static_cast<double>(grid.task_count()));
  call.reserve_scratch(gemm_scratch_size);

  return [=](Context& context) {
    parallel_range.run(context, [&](Range tasks, float* scratch) {
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Index matrix = task / grid.task_count();
        const Range rows = grid.get_row_range(task % grid.task_count());
        const Range columns = grid.get_column_range(task % grid.task_count());
        const float* left_matrix = left.data() + matrix * shape.row_count * shape.depth;
        const float* right_matrix = right.data() + matrix * shape.depth * shape.column_count;
        const StridedMatrix a = left_transposed ? StridedMatrix{left_matrix, 1, shape.row_count}
                                                : StridedMatrix{left_matrix, shape.depth, 1};
        const UnpackedMatrix b = right_transposed ? UnpackedMatrix{right_matrix, 1, shape.depth}
                                                  : UnpackedMatrix{right_matrix, shape.column_count, 1};
        const OutputMatrix c{y.data() + matrix * shape.row_count * shape.column_count, shape.column_count};
        gemm(a.slice_from(rows.begin, 0), b.slice_from(0, columns.begin),
             c.slice_from(rows.begin, columns.begin), {rows.size(), columns.size(), shape.depth}, scratch);
      }
    });
  };
}

}  // namespace

void add_matmul_kernels(Registry& registry) { registry["matmul"] = create_matmul_kernel; }

}  // namespace fastnn::FASTNN_ISA
