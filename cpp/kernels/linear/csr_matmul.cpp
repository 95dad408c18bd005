// y[b, r] = the sum of values[k] * x[b, columns[k]] over k in [starts[r], starts[r + 1]), in the order of k
//
// x is (matrices, depth, width) and y is (matrices, rows, width), both row-major. y is overwritten. The
// gradient is the same kernel on the transposed sparse matrix.
#include "kernels/common/axes.h"
#include "kernels/common/row_prefetch.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

// One row of the sparse matrix, and the dense matrix that it multiplies.
struct CsrRowProduct {
  const float* values;
  const std::int32_t* columns;
  Range entries;
  Index last_entry;  // of the whole matrix
  const float* x;
  Index depth;
  Index width;

  FASTNN_INLINE const float* get_dense_row(Index entry) const {
    return x + validate_index(columns[entry], depth, "columns") * width;
  }

  // Computes `VectorCount` vectors from the column `first` on, in registers.
  template <int VectorCount, class Access>
  FASTNN_INLINE void compute_block(Index first, const Access& access, float* destination) const {
    Vector sums[VectorCount];  // NOLINT(*-avoid-c-arrays): std::array drops vector alignment
#pragma GCC unroll 8
    for (int vector = 0; vector < VectorCount; ++vector) {
      sums[vector] = Vector(0.0F);
    }
    const bool prefetches = should_prefetch_rows(depth * width);
    for (Index entry = entries.begin; entry < entries.end; ++entry) {
      if (prefetches) {
        prefetch_row(get_dense_row(std::min(entry + indexed_row_lookahead, last_entry)) + first,
                     VectorCount * lanes);
      }
      const float* source = get_dense_row(entry) + first;
      const Vector value(values[entry]);
#pragma GCC unroll 8
      for (int vector = 0; vector < VectorCount; ++vector) {
        sums[vector] = xsimd::fma(value, access.load(source + vector * lanes), sums[vector]);
      }
    }
#pragma GCC unroll 8
    for (int vector = 0; vector < VectorCount; ++vector) {
      access.store(destination + first + vector * lanes, sums[vector]);
    }
  }

  // Eight sums hide the FMA latency. The remaining columns take narrower blocks.
  template <int VectorCount = 8>
  FASTNN_INLINE void compute_row(float* destination, Index first = 0) const {
    for (; first + VectorCount * lanes <= width; first += VectorCount * lanes) {
      compute_block<VectorCount>(first, FullAccess(), destination);
    }
    if constexpr (VectorCount > 1) {
      compute_row<VectorCount / 2>(destination, first);
    } else if (first < width) {
      compute_block<1>(first, MaskedAccess(width - first), destination);
    }
  }

  // For a width of 1.
  FASTNN_INLINE float compute_dot_product() const {
    float sum = 0;
    for (Index entry = entries.begin; entry < entries.end; ++entry) {
      sum += values[entry] * x[validate_index(columns[entry], depth, "columns")];
    }
    return sum;
  }
};

Kernel create_csr_matmul_kernel(Call& call) {
  const In x = call.input("x");
  const Out y = call.output("y");
  const Axes input_axes(call, x, "x");
  const Axes axes(call, y, "y");
  call.require(input_axes.outer == axes.outer && input_axes.inner == axes.inner && !axes.is_ragged(),
               "'y' has shape ", y.shape(), ", expected (", input_axes.outer, ", rows, ", input_axes.inner,
               ") to match 'x'");
  const In values = call.input("values");
  const IndicesIn columns = call.input<std::int32_t>("columns", values.size());
  const IndicesIn starts = call.input<std::int32_t>("starts", axes.mean_length() + 1);
  const double entries_per_row = static_cast<double>(values.size()) / static_cast<double>(axes.mean_length());
  const ParallelRange parallel_range = call.create_parallel_range(
      axes.row_count(), 10 + (1 + entries_per_row) * (2 + estimate_copy_cycles(axes.inner)));
  call.requirements.flops = 2 * entries_per_row * static_cast<double>(y.size());
  return [=, width = axes.inner](Context& context) {
    parallel_range.run(context, [&](Range all_rows, float*) {
      axes.for_each_segment(all_rows, [&](Index matrix, Range rows) {
        CsrRowProduct product{.values = values.data(),
                              .columns = columns.data(),
                              .entries = {},
                              .last_entry = values.size() - 1,
                              .x = x.data() + input_axes.get_start(matrix) * width,
                              .depth = input_axes.get_length(matrix),
                              .width = width};
        for (Index row = rows.begin; row < rows.end; ++row) {
          product.entries = {validate_index(starts.data()[row], values.size() + 1, "starts"),
                             validate_index(starts.data()[row + 1], values.size() + 1, "starts")};
          float* destination = y.data() + (axes.get_start(matrix) + row) * width;
          if (width == 1) {
            *destination = product.compute_dot_product();
          } else {
            product.compute_row(destination);
          }
        }
      });
    });
  };
}

}  // namespace

void add_csr_matmul_kernels(Registry& registry) { registry["csr_matmul"] = create_csr_matmul_kernel; }

}  // namespace fastnn::FASTNN_ISA
