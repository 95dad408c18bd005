// y[o, m, i] = the sum of x[o, k, i] over k <= m or, if "reverse", over k >= m.
//
// x and y are row-major (outer, middle, inner), may be ragged, and may alias.
#include "kernels/common/axes.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Scans `column_count` columns of `row_count` rows that are `stride` floats apart.
void compute_prefix_sums(const float* source, float* destination, Index row_count, Index stride,
                         Index column_count) {
  if (column_count == 1) {
    float sum = 0;
    for (Index row = 0; row < row_count; ++row) {
      destination[row * stride] = sum += source[row * stride];
    }
    return;
  }
  copy_floats(source, destination, column_count);
  for (Index row = 1; row < row_count; ++row, source += stride, destination += stride) {
    for_each_vector(column_count, [=](Index index, auto access) {
      access.store(destination + stride + index,
                   access.load(destination + index) + access.load(source + stride + index));
    });
  }
}

Kernel create_cumsum_kernel(Call& call) {
  constexpr Index max_task_columns = 1024;  // the previous row stays in L1
  const In x = call.input("x");
  const Out y = call.output("y", x.size());
  const Axes axes(call, x, "x");
  const Partition blocks = Partition::create_with_max_chunk_size(axes.inner, max_task_columns, lanes);
  const ParallelRange parallel_range = call.create_parallel_range(
      axes.outer * blocks.chunk_count(),
      static_cast<double>(axes.mean_length()) * estimate_copy_cycles(blocks.max_chunk_size()));
  return [=, is_reversed = call.get_flag("reverse")](Context& context) {
    parallel_range.run(context, [&](Range tasks, float*) {
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Index outer = task / blocks.chunk_count();
        const Range columns = blocks[task % blocks.chunk_count()];
        const Index first =
            (is_reversed ? axes.get_start(outer + 1) - 1 : axes.get_start(outer)) * axes.inner;
        compute_prefix_sums(x.data() + first + columns.begin, y.data() + first + columns.begin,
                            axes.get_length(outer), is_reversed ? -axes.inner : axes.inner, columns.size());
      }
    });
  };
}

}  // namespace

void add_scan_kernels(Registry& registry) { registry["cumsum"] = create_cumsum_kernel; }

}  // namespace fastnn::FASTNN_ISA
