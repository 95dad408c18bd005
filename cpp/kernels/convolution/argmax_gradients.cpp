// The gradients of a 1-D convolution of ragged sequences followed by global max pooling. With p = argmax[n,
// f] * stride:
//
//     dW[:, :, f] += upstream[n, f] * x[n, p : p + size]
//     dx[n, p : p + size] += upstream[n, f] * W[:, :, f]
//
// x and dx are (total length, channels), upstream and argmax (sequences, filters), and dW (size, channels,
// filters). Outputs are overwritten. The sequences include their padding, and there is one group and no
// dilation, so a patch is contiguous.
#include "kernels/common/axes.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"
#include "simd/transpose.h"

namespace fastnn::FASTNN_ISA {
namespace {

struct ArgmaxPatches {
  In upstream;
  IndicesIn argmax;
  Axes sequences;
  Index filter_count;
  Index window_size;
  Index stride;
  Index patch_size;  // in floats

  template <class Value>
  ArgmaxPatches(const Call& call, Operand<Value> tensor, const char* name)
      : upstream(call.input("upstream")),
        argmax(call.input<std::int32_t>("argmax", upstream.size())),
        sequences(call, tensor, name),
        filter_count(upstream.column_count()),
        window_size(call.get_integers("size", 2, 1)[0]),
        stride(call.get_integers("stride", 2, 1)[0]),
        patch_size(checked_multiply(window_size, sequences.inner)) {
    call.require(upstream.row_count() == sequences.outer, "'upstream' has ", upstream.row_count(),
                 " rows, expected ", sequences.outer, ", one per sequence of '", name, "'");
  }

  double cycles_per_item() const { return 10 + estimate_copy_cycles(patch_size) / 2; }

  // Adds gradient * the patch of `row` to the weights of `filter` or, if `IsInputGradient`, the reverse.
  template <bool IsInputGradient>
  FASTNN_INLINE void add_patch(Index row, Index filter, const float* source, float* destination) const {
    const float gradient = upstream.data()[row * filter_count + filter];
    if (gradient == 0) {
      return;
    }
    const Index count = floor_div(sequences.get_length(row) - window_size, stride) + 1;
    const Index time_step =
        sequences.get_start(row) +
        validate_index(argmax.data()[row * filter_count + filter], count, "argmax") * stride;
    source += IsInputGradient ? 0 : time_step * sequences.inner;
    destination += IsInputGradient ? time_step * sequences.inner : 0;
    add_scaled(source, gradient, destination, patch_size);
  }
};

Kernel create_argmax_weight_gradient_kernel(Call& call) {
  constexpr Index filter_block_size = 16;  // one cache line of each output row
  const In x = call.input("x");
  const ArgmaxPatches patches(call, x, "x");
  const Out weight = call.output("weight", checked_multiply(patches.patch_size, patches.filter_count));
  const ParallelRange parallel_range = call.create_parallel_range(
      patches.filter_count, patches.cycles_per_item() * static_cast<double>(patches.sequences.outer),
      filter_block_size);
  call.reserve_scratch(filter_block_size * patches.patch_size);
  return [=](Context& context) {
    parallel_range.run(context, [&](Range filter_range, float* sums) {
      for (Index first = filter_range.begin; first < filter_range.end; first += filter_block_size) {
        const Index count = std::min(filter_block_size, filter_range.end - first);
        zero_floats(sums, count * patches.patch_size);
        for (Index row = 0; row < patches.sequences.outer; ++row) {
          for (Index filter = 0; filter < count; ++filter) {
            patches.add_patch<false>(row, first + filter, x.data(), sums + filter * patches.patch_size);
          }
        }
        transpose(sums, patches.patch_size, weight.data() + first, patches.filter_count, count,
                  patches.patch_size);
      }
    });
  };
}

// "weight" is transposed: (filters, size, channels).
Kernel create_argmax_input_gradient_kernel(Call& call) {
  const Out y = call.output("y");
  const ArgmaxPatches patches(call, y, "y");
  const In weight = call.input("weight", checked_multiply(patches.patch_size, patches.filter_count));
  const Axes sequences = patches.sequences;
  const ParallelRange parallel_range = call.create_parallel_range(
      sequences.outer, patches.cycles_per_item() * static_cast<double>(patches.filter_count) +
                           estimate_copy_cycles(y.size() / sequences.outer));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range rows, float*) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        zero_floats(y.data() + sequences.get_start(row) * sequences.inner,
                    sequences.get_length(row) * sequences.inner);
        for (Index filter = 0; filter < patches.filter_count; ++filter) {
          patches.add_patch<true>(row, filter, weight.data() + filter * patches.patch_size, y.data());
        }
      }
    });
  };
}

}  // namespace

void add_argmax_gradient_kernels(Registry& registry) {
  registry["argmax_weight_gradient"] = create_argmax_weight_gradient_kernel;
  registry["argmax_input_gradient"] = create_argmax_input_gradient_kernel;
}

}  // namespace fastnn::FASTNN_ISA
