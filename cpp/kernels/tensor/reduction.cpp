// y[o, i] = the sum, mean, logsumexp or maximum over m of x[o, m, i], and norms of an entire tensor.
//
// x is row-major (outer, middle, inner) and may be ragged. y is (outer, inner), or a scalar for a norm.
// Outputs are overwritten.
#include <cmath>
#include <numeric>

#include "kernels/common/axes.h"
#include "kernels/convolution/pooling.h"
#include "kernels/normalization/softmax.h"
#include "kernels/registry.h"
#include "simd/math.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Long sums are split into parts of this many floats, which limits rounding error and provides parallelism.
constexpr Index max_part_size = 16384;

// Pairwise summation, whose rounding error grows with the logarithm of `count`.
template <class Term>
float sum_terms(const float* values, Index count, const Term& compute_term) {  // NOLINT(misc-no-recursion)
  constexpr Index max_leaf_size = 32 * lanes;
  if (count > max_leaf_size) {
    const Index half = round_up(count / 2, lanes);
    return sum_terms(values, half, compute_term) + sum_terms(values + half, count - half, compute_term);
  }
  Vector sum(0.0F);
  for_each_vector(count, [&](Index index, auto access) { sum += compute_term(access.load(values + index)); });
  return xsimd::reduce_add(sum);
}

constexpr Index max_reduced_columns = max_part_size / 16;  // of one task

// Returns exp(value - maximum). A finite shift keeps NaN out of a row whose maximum is infinite.
FASTNN_INLINE Vector exponentiate_below(Vector value, Vector maximum) {
  const Vector limit(std::numeric_limits<float>::max());
  return Exponential(value - clip(maximum, -limit, limit)).value();
}

float compute_row_logsumexp(const float* row, Index count) {
  const float maximum = find_row_maximum(row, count);
  Vector sum(0.0F);
  for_each_vector(count, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
    sum += access.fill_unused_lanes(exponentiate_below(access.load(row + index), Vector(maximum)), 0.0F);
  });
  return maximum + std::log(xsimd::reduce_add(sum));
}

// Like `compute_row_logsumexp`, for each of at most `max_reduced_columns` columns.
void compute_column_logsumexp(const float* source, Index row_stride, Index row_count, Index column_count,
                              float* destination) {
  std::array<float, max_reduced_columns> maxima;  // NOLINT(*-member-init): only the used part is filled
  std::array<float, max_reduced_columns> sums;    // NOLINT(*-member-init)
  fill_floats(maxima.data(), round_up(column_count, lanes), -infinity);
  zero_floats(sums.data(), round_up(column_count, lanes));
  for (Index row = 0; row < row_count; ++row) {
    for_each_vector(column_count, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
      const Vector value = access.load(source + row * row_stride + index);
      FullAccess::store(&maxima[index], xsimd::max(FullAccess::load(&maxima[index]), value));
    });
  }
  for (Index row = 0; row < row_count; ++row) {
    for_each_vector(column_count, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
      const Vector term = exponentiate_below(access.load(source + row * row_stride + index),
                                             FullAccess::load(&maxima[index]));
      FullAccess::store(&sums[index], FullAccess::load(&sums[index]) + term);
    });
  }
  for_each_vector(column_count, [&](Index index, auto access) {
    access.store(destination + index,
                 FullAccess::load(&maxima[index]) + xsimd::log(FullAccess::load(&sums[index])));
  });
}

// y[o, i] = the sum or, with the flag "mean", the mean over m of x[o, m, i]. If `IsLogarithmic`, x and y hold
// the logarithms of the terms and of the sum.
template <bool IsLogarithmic>
class Sum {
 public:
  explicit Sum(Call& call)
      : x_(call.input("x")),
        axes_(call, x_, "x"),
        y_(call.output("y", axes_.outer * axes_.inner)),
        is_mean_(!IsLogarithmic && call.get_flag("mean")),
        parts_(axes_.is_ragged()
                   ? Partition(1, 1)
                   : Partition::create_with_max_chunk_size(axes_.mean_length(),
                                                           std::max<Index>(max_part_size / axes_.inner, 64))),
        columns_(Partition::create_with_max_chunk_size(axes_.inner, max_reduced_columns, lanes)) {
    const Index part_count = parts_.chunk_count();
    const Index task_count = axes_.outer * part_count * columns_.chunk_count();
    call.reserve_shared(part_count > 1 ? y_.size() * part_count : 0);
    const Index task_size = x_.size() / task_count;
    first_pass_ =
        call.create_parallel_range(task_count, IsLogarithmic ? estimate_softmax_cycles(task_size)
                                                             : 10 + estimate_copy_cycles(task_size));
    second_pass_ = call.create_parallel_range(
        axes_.outer, part_count > 1 ? estimate_copy_cycles(part_count * axes_.inner) : 0);
  }

  void operator()(Context& context) const {
    const Index inner = axes_.inner;
    const Index part_count = parts_.chunk_count();
    first_pass_.run(context, [&](Range tasks, float*) {
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        // avoids divisions for short rows
        const bool is_unpartitioned = part_count == 1 && columns_.chunk_count() == 1;
        const Index part = is_unpartitioned ? task : task / columns_.chunk_count();
        const Index outer = is_unpartitioned ? task : part / part_count;
        const Range columns = is_unpartitioned ? Range{0, inner} : columns_[task % columns_.chunk_count()];
        const Range rows = part_count > 1 ? parts_[part % part_count] : Range{0, axes_.get_length(outer)};
        reduce_rows(x_.data() + (axes_.get_start(outer) + rows.begin) * inner, rows.size(), columns,
                    part_count > 1 ? 1 : get_divisor(outer),
                    (part_count > 1 ? context.shared : y_.data()) + part * inner);
      }
    });
    if (part_count > 1) {
      second_pass_.run(context, [&](Range outer_range, float*) {
        for (Index outer = outer_range.begin; outer < outer_range.end; ++outer) {
          reduce_rows(context.shared + outer * part_count * inner, part_count, {0, inner}, get_divisor(outer),
                      y_.data() + outer * inner);
        }
      });
    }
  }

 private:
  float get_divisor(Index outer) const { return is_mean_ ? static_cast<float>(axes_.get_length(outer)) : 1; }

  FASTNN_INLINE void reduce_rows(const float* source, Index row_count, Range columns, float divisor,
                                 float* destination) const {
    if (axes_.inner == 1) {
      *destination = IsLogarithmic ? compute_row_logsumexp(source, row_count)
                                   : sum_terms(source, row_count, std::identity()) / divisor;
      return;
    }
    if (IsLogarithmic) {
      compute_column_logsumexp(source + columns.begin, axes_.inner, row_count, columns.size(),
                               destination + columns.begin);
      return;
    }
    sum_columns(source + columns.begin, axes_.inner, row_count, columns.size(), destination + columns.begin,
                false);
    if (divisor != 1) {
      for_each_vector(columns, [&](Index index, auto access) {
        access.store(destination + index, access.load(destination + index) * Vector(1 / divisor));
      });
    }
  }

  In x_;
  Axes axes_;
  Out y_;
  bool is_mean_;
  Partition parts_;
  Partition columns_;
  ParallelRange first_pass_;
  ParallelRange second_pass_;
};

// Returns the first maximum of `values`, or the first NaN, and its index.
std::pair<float, std::int32_t> find_first_maximum(const float* values, Index count) {
  RunningArgmax running_argmax{Vector(-infinity), IntVector(0)};
  for_each_vector(count, [&](Index index, auto access) {
    running_argmax.update(access.fill_unused_lanes(access.load(values + index), -infinity),
                          get_lane_indices<std::int32_t>() + broadcast_index(index));
  });
  Mask is_maximum = xsimd::isnan(running_argmax.value);
  if (xsimd::none(is_maximum)) {
    is_maximum = running_argmax.value == Vector(xsimd::reduce_max(running_argmax.value));
  }
  const std::int32_t position = xsimd::reduce_min(xsimd::select(
      xsimd::batch_bool_cast<std::int32_t>(is_maximum), running_argmax.index, broadcast_index(count - 1)));
  return {values[position], position};
}

// Like `find_first_maximum`, for each column. `values` and `indices` are padded to full vectors.
void find_column_maxima(const float* source, Index row_count, Index column_count, float* values,
                        std::int32_t* indices) {
  fill_floats(values, round_up(column_count, lanes), -infinity);
  std::fill_n(indices, round_up(column_count, lanes), 0);
  for (Index row = 0; row < row_count; ++row) {
    for_each_vector(column_count, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
      RunningArgmax running_argmax{FullAccess::load(values + index),
                                   load_integers(FullAccess(), indices + index)};
      running_argmax.update(access.load(source + row * column_count + index), broadcast_index(row));
      FullAccess::store(values + index, running_argmax.value);
      store_integers(FullAccess(), indices + index, running_argmax.index);
    });
  }
}

// y[o, i] = the first maximum of x[o, m, i], or the first NaN;  argmax[o, i] = its m. Both are optional.
Kernel create_max_kernel(Call& call) {
  const In x = call.input("x");
  const Axes axes(call, x, "x");
  const Out y = call.optional_output("y", axes.outer * axes.inner);
  const IndicesOut argmax = call.optional_output<std::int32_t>("argmax", axes.outer * axes.inner);
  const ParallelRange parallel_range =
      call.create_parallel_range(axes.outer, 20 + 2 * estimate_copy_cycles(x.size() / axes.outer));
  call.reserve_scratch(2 * round_up(axes.inner, lanes));
  return [=, inner = axes.inner](Context& context) {
    parallel_range.run(context, [&](Range outer_range, float* scratch) {
      float* const values = scratch;
      auto* const indices = reinterpret_cast<std::int32_t*>(scratch + round_up(inner, lanes));
      for (Index outer = outer_range.begin; outer < outer_range.end; ++outer) {
        const float* source = x.data() + axes.get_start(outer) * inner;
        if (inner == 1) {
          std::tie(*values, *indices) = find_first_maximum(source, axes.get_length(outer));
        } else {
          find_column_maxima(source, axes.get_length(outer), inner, values, indices);
        }
        if (y) {
          std::copy_n(values, inner, y.data() + outer * inner);
        }
        if (argmax) {
          std::copy_n(indices, inner, argmax.data() + outer * inner);
        }
      }
    });
  };
}

// y[o, m, i] = upstream[o, i] if m == argmax[o, i], and zero otherwise
Kernel create_max_gradient_kernel(Call& call) {
  const Out y = call.output("y");
  const Axes axes(call, y, "y");
  const In upstream = call.input("upstream", axes.outer * axes.inner);
  const IndicesIn argmax = call.input<std::int32_t>("argmax", upstream.size());
  const ParallelRange parallel_range = call.create_parallel_range(
      axes.outer, estimate_copy_cycles(y.size() / axes.outer) + 3.0 * static_cast<double>(axes.inner));
  return [=, inner = axes.inner](Context& context) {
    parallel_range.run(context, [&](Range outer_range, float*) {
      for (Index outer = outer_range.begin; outer < outer_range.end; ++outer) {
        float* destination = y.data() + axes.get_start(outer) * inner;
        zero_floats(destination, axes.get_length(outer) * inner);
        for (Index column = 0; column < inner; ++column) {
          const Index offset = outer * inner + column;
          destination[validate_index(argmax.data()[offset], axes.get_length(outer), "argmax") * inner +
                      column] = upstream.data()[offset];
        }
      }
    });
  };
}

// Sums a function of each element of a tensor. The parts are summed in float64.
class TermSum {
 public:
  explicit TermSum(Call& call)
      : x_(call.input("x")),
        parts_(Partition::create_with_max_chunk_size(x_.size(), max_part_size, lanes)),
        parallel_range_(
            call.create_parallel_range(parts_.chunk_count(), estimate_copy_cycles(parts_.max_chunk_size()))) {
    call.reserve_shared(parts_.chunk_count());
  }

  template <class Term>
  double operator()(Context& context, const Term& compute_term) const {
    parallel_range_.run(context, [&](Range range, float*) {
      for (Index part = range.begin; part < range.end; ++part) {
        context.shared[part] = sum_terms(x_.data() + parts_[part].begin, parts_[part].size(), compute_term);
      }
    });
    return std::accumulate(context.shared, context.shared + parts_.chunk_count(), 0.0);
  }

 private:
  In x_;
  Partition parts_;
  ParallelRange parallel_range_;
};

// y = l1 * sum(|x|) + l2 * sum(x^2)
Kernel create_l1_l2_penalty_kernel(Call& call) {
  const Out y = call.output("y", 1);
  const auto compute_term = [l1 = call.get_float("l1"), l2 = call.get_float("l2")](Vector value) {
    return xsimd::abs(value) * xsimd::fma(xsimd::abs(value), Vector(l2), Vector(l1));
  };
  return [=, sum = TermSum(call)](Context& context) {
    *y.data() = static_cast<float>(sum(context, compute_term));
  };
}

// y = sqrt(sum(x^2)), also where the squares overflow float32
Kernel create_l2_norm_kernel(Call& call) {
  // Scales the largest float32 to 2^48, so that a part's sum of squares stays finite.
  constexpr float overflow_scale = 0x1p-80F;
  // Clipping divides by the norm, and the quotient of a larger one could be flushed to zero.
  constexpr double max_norm = 0x1p100;
  const Out y = call.output("y", 1);
  return [=, sum = TermSum(call)](Context& context) {
    double norm = std::sqrt(sum(context, [](Vector value) { return value * value; }));
    if (std::isinf(norm)) {
      const auto compute_scaled_square = [scale = Vector(overflow_scale)](Vector value) {
        return (value * scale) * (value * scale);
      };
      norm = std::sqrt(sum(context, compute_scaled_square)) / overflow_scale;
    }
    if (norm > max_norm) {
      context.diverged.store(true, std::memory_order_relaxed);
    }
    *y.data() = static_cast<float>(norm);
  };
}

}  // namespace

void add_reduction_kernels(Registry& registry) {
  registry["sum"] = create_kernel<Sum<false>>;
  registry["logsumexp"] = create_kernel<Sum<true>>;
  registry["max"] = create_max_kernel;
  registry["max_gradient"] = create_max_gradient_kernel;
  registry["l1_l2_penalty"] = create_l1_l2_penalty_kernel;
  registry["l2_norm"] = create_l2_norm_kernel;
}

}  // namespace fastnn::FASTNN_ISA
