// y = exp(x) / sum(exp(x)) over the last axis, its logarithm, and their gradients in terms of their outputs.
//
// All operands are (rows, columns), row-major. Gradients are not accumulated.
#include "kernels/normalization/softmax.h"

#include <cmath>

#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

// y = softmax(x) or, if `IsLog`, its logarithm
template <bool IsLog>
Kernel create_softmax_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y", x.size());
  const Index column_count = x.column_count();
  const ParallelRange parallel_range =
      call.create_parallel_range(x.row_count(), estimate_softmax_cycles(column_count));
  call.reserve_scratch(round_up(column_count, lanes));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range rows, float* scratch) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const float* source = x.data() + row * column_count;
        float* destination = y.data() + row * column_count;
        const float maximum = find_row_maximum(source, column_count);
        const float sum = compute_shifted_exponentials(source, column_count, maximum, scratch);
        const Vector scale(IsLog ? std::log(sum) : 1 / sum);
        for_each_vector(column_count, [&](Index index, auto access) {
          access.store(destination + index, IsLog ? access.load(source + index) - Vector(maximum) - scale
                                                  : FullAccess::load(scratch + index) * scale);
        });
      }
    });
  };
}

// y * (upstream - dot(upstream, y)) or, if `IsLog`, upstream - exp(y) * sum(upstream)
template <bool IsLog>
Kernel create_softmax_gradient_kernel(Call& call) {
  const In output = call.input("output");
  const In upstream = call.input("upstream", output.size());
  const Out y = call.output("y", output.size());
  const Index column_count = output.column_count();
  const ParallelRange parallel_range =
      call.create_parallel_range(output.row_count(), estimate_softmax_cycles(column_count) / (IsLog ? 1 : 3));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range rows, float*) {
      for (Index first = rows.begin * column_count; first < rows.end * column_count; first += column_count) {
        const float* result = output.data() + first;
        const float* gradient = upstream.data() + first;
        float* destination = y.data() + first;
        const Vector sum(IsLog ? sum_row(gradient, column_count)
                               : dot_product(result, gradient, column_count));
        for_each_vector(column_count, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
          const Vector output_value = access.load(result + index);
          access.store(destination + index, IsLog ? xsimd::fnma(Exponential(output_value).value(), sum,
                                                                access.load(gradient + index))
                                                  : output_value * (access.load(gradient + index) - sum));
        });
      }
    });
  };
}

}  // namespace

void add_softmax_kernels(Registry& registry) {
  registry["softmax"] = create_softmax_kernel<false>;
  registry["softmax_gradient"] = create_softmax_gradient_kernel<false>;
  registry["log_softmax"] = create_softmax_kernel<true>;
  registry["log_softmax_gradient"] = create_softmax_gradient_kernel<true>;
}

}  // namespace fastnn::FASTNN_ISA
