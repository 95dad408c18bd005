// y = (x - mean) / sqrt(variance + epsilon) * weight + bias, with the statistics of each row. RMS norm
// is not centered: its mean and bias are zero, and its variance is the mean square.
//
// x and y are (rows, columns), row-major, and weight and bias are (columns). "statistics" (rows, 2) stores
// each row's mean and inverse standard deviation for the gradient. Gradients are not accumulated.
#include <cmath>

#include "kernels/common/dropout.h"
#include "kernels/optimizer/update.h"
#include "kernels/registry.h"
#include "simd/math.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

double estimate_layer_norm_cycles(Index column_count) {
  return 40 + 5.0 * static_cast<double>(ceil_div(column_count, lanes));
}

// Returns the mean and the inverse standard deviation. The second pass also corrects the mean's rounding
// error.
FASTNN_INLINE std::pair<float, float> compute_row_statistics(const float* row, Index column_count,
                                                             float epsilon) {
  const float inverse_count = 1.0F / static_cast<float>(column_count);
  const float initial_mean = sum_row(row, column_count) * inverse_count;
  Vector sum(0.0F);
  Vector squares(0.0F);
  for_each_vector(column_count, [&](Index index, auto access) {
    const Vector deviation = access.fill_unused_lanes(access.load(row + index) - Vector(initial_mean), 0.0F);
    sum += deviation;
    squares = xsimd::fma(deviation, deviation, squares);
  });
  const float error = xsimd::reduce_add(sum) * inverse_count;
  const float variance = std::max(xsimd::reduce_add(squares) * inverse_count - error * error, 0.0F);
  return {initial_mean + error, 1 / std::sqrt(variance + epsilon)};
}

FASTNN_INLINE std::pair<float, float> compute_uncentered_statistics(const float* row, Index column_count,
                                                                    float epsilon) {
  return {0.0F,
          1 / std::sqrt(dot_product(row, row, column_count) / static_cast<float>(column_count) + epsilon)};
}

template <bool IsCentered>
Kernel create_row_norm_kernel(Call& call) {
  const In x = call.input("x");
  const Index column_count = x.column_count();
  const In weight = call.input("weight", column_count);
  const In bias = IsCentered ? call.input("bias", column_count) : In();
  const Out y = call.output("y", x.size());
  const Out statistics = call.optional_output("statistics", 2 * x.row_count());
  const ParallelRange parallel_range =
      call.create_parallel_range(x.row_count(), estimate_layer_norm_cycles(column_count));
  return [=, epsilon = call.get_float("epsilon")](Context& context) {
    parallel_range.run(context, [&](Range rows, float*) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const float* source = x.data() + row * column_count;
        const auto [mean, scale] = IsCentered ? compute_row_statistics(source, column_count, epsilon)
                                              : compute_uncentered_statistics(source, column_count, epsilon);
        for_each_vector(column_count, [source, destination = y.data() + row * column_count,
                                       gain = weight.data(), shift = bias.data(), mean = Vector(mean),
                                       scale = Vector(scale)](Index index, auto access) {
          const Vector value = access.load(source + index);
          access.store(destination + index,
                       IsCentered ? xsimd::fma((value - mean) * scale, access.load(gain + index),
                                               access.load(shift + index))
                                  : value * scale * access.load(gain + index));
        });
        if (statistics) {
          statistics.data()[2 * row] = mean;
          statistics.data()[2 * row + 1] = scale;
        }
      }
    });
  };
}

// With z the standardized row and g = upstream * weight:  dx = (g - mean(g) - z * mean(g * z)) / deviation
// RMS norm lacks the term mean(g). The optional input "addend" is added to dx, and the optional output
// "dropped" is the dropout of that sum.
template <bool IsCentered>
class RowNormGradient {
 public:
  explicit RowNormGradient(Call& call)
      : x_(call.input("x")),
        column_count_(x_.column_count()),
        upstream_(call.input("upstream", x_.size())),
        weight_(call.input("weight", column_count_)),
        statistics_(call.input("statistics", 2 * x_.row_count())),
        input_gradient_(call.optional_output("x", x_.size())),
        addend_(call.optional_input("addend", x_.size())),
        dropped_(call.optional_output("dropped", x_.size())),
        cycles_(2 * estimate_layer_norm_cycles(column_count_) * static_cast<double>(x_.row_count())),
        parts_(x_.row_count(),
               PartialSums::choose_part_count(2 * column_count_, x_.row_count(), 4 * cycles_)),
        weight_sums_(call, GradientSink(call, "weight", column_count_), column_count_, parts_.chunk_count()),
        bias_sums_(call, IsCentered ? GradientSink(call, "bias", column_count_) : GradientSink(),
                   column_count_, parts_.chunk_count()),
        thread_count_(call.request_threads(cycles_)) {
    call.reserve_scratch(2 * round_up(column_count_, lanes));
    if (dropped_) {
      call.require(input_gradient_ && dropped_.shape().size() > 1 && dropped_.shape() == x_.shape(),
                   "'dropped' has shape ", dropped_.shape(),
                   ", expected the output 'x' too, and at least 2 axes with the shape ", x_.shape(),
                   " of the input 'x'");
      keys_ = SampleKeys(call, dropped_);
      dropout_ = DropoutFunction(call);
    }
  }

  void operator()(Context& context) const {
    context.team.parallel_for(parts_.chunk_count(), thread_count_, [&](Index part, float* scratch) {
      const Index padded_size = round_up(column_count_, lanes);
      zero_floats(scratch, 2 * padded_size);
      for (Index row = parts_[part].begin; row < parts_[part].end; ++row) {
        run_row(row, scratch, scratch + padded_size);
        if (dropped_) {
          apply_dropout(context, row);
        }
      }
      for (const auto& [sums, source] :
           {std::pair(&weight_sums_, scratch), std::pair(&bias_sums_, scratch + padded_size)}) {
        if (*sums) {
          copy_floats(source, sums->get_part(context, part), column_count_);
        }
      }
    });
    weight_sums_.reduce_parts(context);
    bias_sums_.reduce_parts(context);
  }

 private:
  void run_row(Index row, float* weight_sums, float* bias_sums) const {
    const float* x = x_.data() + row * column_count_;
    const float* upstream = upstream_.data() + row * column_count_;
    const float* weight = weight_.data();
    const Vector mean(statistics_.data()[2 * row]);
    const Vector scale(statistics_.data()[2 * row + 1]);
    Vector sum(0.0F);  // NOLINT(misc-const-correctness): modified if IsCentered
    Vector dot(0.0F);
    for_each_vector(column_count_, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
      const Vector gradient = access.load(upstream + index);
      const Vector product =
          gradient * access.fill_unused_lanes((access.load(x + index) - mean) * scale, 0.0F);
      FullAccess::store(weight_sums + index, FullAccess::load(weight_sums + index) + product);
      if constexpr (IsCentered) {
        FullAccess::store(bias_sums + index, FullAccess::load(bias_sums + index) + gradient);
        sum = xsimd::fma(gradient, access.load(weight + index), sum);
      }
      dot = xsimd::fma(product, access.load(weight + index), dot);
    });
    if (!input_gradient_) {
      return;
    }
    const float inverse_count = 1.0F / static_cast<float>(column_count_);
    const Vector offset(xsimd::reduce_add(sum) * inverse_count);
    const Vector slope = Vector(xsimd::reduce_add(dot) * inverse_count) * scale;
    float* destination = input_gradient_.data() + row * column_count_;
    const float* addend = addend_ ? addend_.data() + row * column_count_ : nullptr;
    for_each_vector(column_count_, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
      const Vector centered = xsimd::fms(access.load(upstream + index), access.load(weight + index), offset);
      const Vector gradient = xsimd::fnma(access.load(x + index) - mean, slope, centered) * scale;
      access.store(destination + index,
                   addend != nullptr ? gradient + access.load(addend + index) : gradient);
    });
  }

  void apply_dropout(const Context& context, Index row) const {
    keys_.for_each_vector_in_sample(
        context, {row * column_count_, (row + 1) * column_count_},
        [source = input_gradient_.data(), destination = dropped_.data(), dropout = dropout_](
            Index offset, auto access, std::uint64_t key, Index index) FASTNN_INLINE_LAMBDA {
          access.store(destination + offset, dropout(access.load(source + offset), key, index));
        });
  }

  In x_;
  Index column_count_;
  In upstream_;
  In weight_;
  In statistics_;
  Out input_gradient_;
  In addend_;
  Out dropped_;
  SampleKeys keys_;
  DropoutFunction dropout_;
  double cycles_;
  Partition parts_;
  PartialSums weight_sums_;
  PartialSums bias_sums_;
  int thread_count_;
};

}  // namespace

void add_layer_norm_kernels(Registry& registry) {
  registry["layer_norm"] = create_row_norm_kernel<true>;
  registry["layer_norm_gradient"] = create_kernel<RowNormGradient<true>>;
  registry["rms_norm"] = create_row_norm_kernel<false>;
  registry["rms_norm_gradient"] = create_kernel<RowNormGradient<false>>;
}

}  // namespace fastnn::FASTNN_ISA
