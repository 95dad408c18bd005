// y = epilogue((x - mean) / sqrt(variance + epsilon) * weight + shift)
//
// x and y are (R, channels), row-major, and the other operands are (channels). With z for the normalized x,
// and sums over all R rows, the gradients are
//
//     shift = sum(upstream)     weight = sum(upstream * z)
//     x = weight / sqrt(variance + epsilon) * (upstream - shift gradient / R - z * weight gradient / R)
//
// where the last two terms apply only if mean and variance are batch statistics. Gradients are not
// accumulated.
#include "kernels/common/epilogue.h"
#include "kernels/normalization/batch_statistics.h"
#include "kernels/optimizer/update.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

constexpr double cycles_per_float = 3.0 / lanes;

// A part has enough rows to amortize its setup, and few enough for accurate sums and many threads.
Partition partition_rows(const In& x) {
  return Partition::create_with_max_chunk_size(x.row_count(), std::max<Index>(32768 / x.column_count(), 64));
}

// The operands shared by the normalization kernel and its gradients.
struct Normalization {
  In x;
  In mean;
  In variance;
  float epsilon;
  ChannelBlock block;

  explicit Normalization(const Call& call)
      : x(call.input("x")),
        mean(call.input("mean", x.column_count())),
        variance(call.input("variance", x.column_count())),
        epsilon(call.get_float("epsilon")),
        block(x.column_count()) {}

  template <class Access>
  FASTNN_INLINE Vector compute_inverse_deviation(Index channel, Access access) const {
    return divide(Vector(1.0F), sqrt_exact(access.load(variance.data() + channel) + Vector(epsilon)));
  }

  // Fills `block_values` with compute_coefficient(channel, access).
  template <class Coefficient>
  const float* fill_block(float* block_values, const Coefficient& compute_coefficient) const {
    for_each_vector(block.channel_count, [&](Index index, auto access) {
      FullAccess::store(block_values + index, compute_coefficient(index, access));
    });
    block.broadcast_channels(block_values, block_values);
    return block_values;
  }

  const float* fill_block(float* block_values, const In& values) const {
    block.broadcast_channels(values.data(), block_values);
    return block_values;
  }

  // Calls body(offset in x, index in the channel block, access) for each vector of `rows`.
  template <class Body>
  FASTNN_INLINE void for_each_block_vector(Range rows, const Body& body) const {
    const Index block_size = block.size;
    const Index end = rows.end * block.channel_count;
    for (Index first = rows.begin * block.channel_count; first < end; first += block_size) {
      for_each_vector(std::min(block_size, end - first), [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
        body(first + index, index, access);
      });
    }
  }

  ParallelRange create_row_range(Call& call) const {
    return call.create_parallel_range(x.row_count(),
                                      cycles_per_float * static_cast<double>(block.channel_count),
                                      block.size / block.channel_count);
  }
};

Kernel create_moments_kernel(Call& call) {
  const In x = call.input("x");
  const Partition parts = partition_rows(x);
  const BatchStatistics statistics(call, x.column_count(), parts.chunk_count());
  call.require(static_cast<bool>(statistics), "the required output 'mean' is missing");
  const int thread_count = call.request_threads(cycles_per_float * static_cast<double>(x.size()));
  call.reserve_scratch(statistics.scratch_size());
  return [=](Context& context) {
    context.team.parallel_for(parts.chunk_count(), thread_count, [&](Index index, float* scratch) {
      statistics.accumulate_part(context, index, x.data() + parts[index].begin * x.column_count(),
                                 parts[index].size(), scratch);
    });
    statistics.reduce_parts(context);
  };
}

Kernel create_normalize_kernel(Call& call) {
  const Normalization norm(call);
  const In weight = call.input("weight", norm.x.column_count());
  const In shift = call.input("shift", norm.x.column_count());
  const Out y = call.output("y", norm.x.size());
  const EpilogueOperands operands(call, y.size(), norm.x.column_count());
  call.reserve_scratch(3 * norm.block.padded_size());
  return [=, parallel_range = norm.create_row_range(call)](Context& context) {
    parallel_range.run(context, [&](Range rows, float* scratch) {
      const float* means = norm.fill_block(scratch, norm.mean);
      const float* shifts = norm.fill_block(scratch + norm.block.padded_size(), shift);
      const float* scales =
          norm.fill_block(scratch + 2 * norm.block.padded_size(), [&](Index index, auto access) {
            return access.load(weight.data() + index) * norm.compute_inverse_deviation(index, access);
          });
      norm.for_each_block_vector(
          rows, [=, source = norm.x.data(), destination = y.data(), epilogue = operands.get_epilogue()](
                    Index offset, Index index, auto access) FASTNN_INLINE_LAMBDA {
            const Vector centered = access.load(source + offset) - FullAccess::load(means + index);
            const Vector value =
                xsimd::fma(centered, FullAccess::load(scales + index), FullAccess::load(shifts + index));
            access.store(destination + offset, apply_epilogue(epilogue, value, offset, 0, access));
          });
    });
  };
}

Kernel create_normalize_weight_gradient_kernel(Call& call) {
  const Normalization norm(call);
  const Index channel_count = norm.x.column_count();
  const In upstream = call.input("upstream", norm.x.size());
  const Partition parts = partition_rows(norm.x);
  const PartialSums weight(call, GradientSink(call, "weight", channel_count), channel_count,
                           parts.chunk_count());
  const PartialSums shift(call, GradientSink(call, "shift", channel_count), channel_count,
                          parts.chunk_count());
  validate_sink(call, static_cast<bool>(weight), "weight");
  validate_sink(call, static_cast<bool>(shift), "shift");
  const int thread_count = call.request_threads(cycles_per_float * static_cast<double>(norm.x.size()));
  call.reserve_scratch(3 * norm.block.padded_size());
  return [=](Context& context) {
    context.team.parallel_for(parts.chunk_count(), thread_count, [&](Index part, float* sums) {
      float* products = sums + norm.block.padded_size();
      zero_floats(sums, 2 * norm.block.padded_size());
      const float* means = norm.fill_block(sums + 2 * norm.block.padded_size(), norm.mean);
      norm.for_each_block_vector(
          parts[part], [=, x = norm.x.data(), gradients = upstream.data()](Index offset, Index index,
                                                                           auto access) FASTNN_INLINE_LAMBDA {
            const Vector gradient = access.load(gradients + offset);
            const Vector centered = access.load(x + offset) - access.load(means + index);
            FullAccess::store(sums + index, FullAccess::load(sums + index) + gradient);
            FullAccess::store(products + index,
                              xsimd::fma(gradient, centered, FullAccess::load(products + index)));
          });
      float* scaled = weight.get_part(context, part);
      norm.block.sum_channels(sums, shift.get_part(context, part));
      norm.block.sum_channels(products, scaled);
      for_each_vector(channel_count, [&](Index index, auto access) {
        access.store(scaled + index,
                     access.load(scaled + index) * norm.compute_inverse_deviation(index, access));
      });
    });
    weight.reduce_parts(context);
    shift.reduce_parts(context);
  };
}

// Reads "weight_gradient" and "shift_gradient" if mean and variance are batch statistics.
Kernel create_normalize_input_gradient_kernel(Call& call) {
  const Normalization norm(call);
  const Index channel_count = norm.x.column_count();
  const In upstream = call.input("upstream", norm.x.size());
  const In weight = call.input("weight", channel_count);
  const In weight_gradient = call.optional_input("weight_gradient", channel_count);
  const In shift_gradient = weight_gradient ? call.input("shift_gradient", channel_count) : In();
  const Out y = call.output("y", norm.x.size());
  call.reserve_scratch(4 * norm.block.padded_size());
  return [=, parallel_range = norm.create_row_range(call)](Context& context) {
    parallel_range.run(context, [&](Range rows, float* scratch) {
      const auto compute_mean = [&, inverse_count = 1.0F / static_cast<float>(norm.x.row_count())](
                                    const In& sums, Index index, auto access) {
        return sums ? access.load(sums.data() + index) * Vector(inverse_count) : Vector(0.0F);
      };
      const Index stride = norm.block.padded_size();
      const float* means = norm.fill_block(scratch, norm.mean);
      const float* scales = norm.fill_block(scratch + stride, [&](Index index, auto access) {
        return access.load(weight.data() + index) * norm.compute_inverse_deviation(index, access);
      });
      const float* offsets = norm.fill_block(scratch + 2 * stride, [&](Index index, auto access) {
        return compute_mean(shift_gradient, index, access);
      });
      const float* slopes = norm.fill_block(scratch + 3 * stride, [&](Index index, auto access) {
        return compute_mean(weight_gradient, index, access) * norm.compute_inverse_deviation(index, access);
      });
      norm.for_each_block_vector(
          rows, [=, x = norm.x.data(), gradients = upstream.data(), destination = y.data()](
                    Index offset, Index index, auto access) FASTNN_INLINE_LAMBDA {
            const Vector centered = access.load(x + offset) - FullAccess::load(means + index);
            const Vector projection =
                xsimd::fma(centered, FullAccess::load(slopes + index), FullAccess::load(offsets + index));
            access.store(destination + offset,
                         (access.load(gradients + offset) - projection) * FullAccess::load(scales + index));
          });
    });
  };
}

// Updates the running statistics with "momentum". It defaults to max(0.1, 1 / batches), so they are the
// arithmetic mean of the first ten batches and independent of their initial values. The variance is unbiased.
Kernel create_track_moments_kernel(Call& call) {  // NOLINT(misc-const-correctness): the registry's signature
  const In mean = call.input("mean");
  const In variance = call.input("variance", mean.size());
  const Out running_mean = call.get_state("running_mean", mean.size());
  const Out running_variance = call.get_state("running_variance", mean.size());
  const Out batch_count = call.get_state("batches", 1);
  const auto row_count = static_cast<float>(call.get_integer("rows", 1));
  const bool has_momentum = call.has_attribute("momentum");
  const float base_momentum = call.get_float("momentum", 0.1F);
  return [=](Context& context) {
    if (row_count == 1) {  // a batch of one sequence of one step has no variance
      return;
    }
    const float mean_momentum = 1 / ++*batch_count.data();
    const float momentum = has_momentum ? base_momentum : std::max(base_momentum, mean_momentum);
    const auto update_running_average = [&](float* running, const float* batch_values, float factor) {
      for_each_vector(mean.size(), [&](Index index, auto access) {
        access.store(running + index, xsimd::fma(access.load(batch_values + index), Vector(momentum * factor),
                                                 access.load(running + index) * Vector(1 - momentum)));
      });
      if (find_invalid(running, mean.size()) < mean.size()) {
        context.diverged.store(true, std::memory_order_relaxed);
      }
    };
    update_running_average(running_mean.data(), mean.data(), 1);
    update_running_average(running_variance.data(), variance.data(), row_count / (row_count - 1));
  };
}

}  // namespace

void add_batch_norm_kernels(Registry& registry) {
  registry["moments"] = create_moments_kernel;
  registry["normalize"] = create_normalize_kernel;
  registry["normalize_weight_gradient"] = create_normalize_weight_gradient_kernel;
  registry["normalize_input_gradient"] = create_normalize_input_gradient_kernel;
  registry["track_moments"] = create_track_moments_kernel;
}

}  // namespace fastnn::FASTNN_ISA
