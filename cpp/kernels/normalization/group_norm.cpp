// y = (x - mean) / sqrt(variance + epsilon) * weight + bias, with the statistics of each sample and group.
//
// x and y are (samples, positions, channels), and may be ragged. A group is channels / "groups" consecutive
// channels at all positions. "statistics" (samples, groups, 2) stores each mean and inverse standard
// deviation. With z for the standardized x, g = upstream * weight, and means over a group, the gradients are
//
//     bias = sum(upstream)     weight = sum(upstream * z)     x = (g - mean(g) - z * mean(g * z)) / deviation
//
// Gradients are not accumulated.
#include <cmath>

#include "base/buffer.h"
#include "kernels/common/axes.h"
#include "kernels/normalization/batch_statistics.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Splits each sample into parts by its own shape. A first pass computes two sums for each channel of a part,
// and a second pass maps the part's values by coefficients from the sums of its whole sample.
class GroupNormPlan {
 public:
  struct Part {
    Index sample;
    Range rows;
  };

  // The blocks of scratch memory that a task may use.
  static constexpr Index block_count = 6;

  GroupNormPlan(Call& call, In x)
      : axes(call, x, "x"),
        block(axes.inner),
        group_count(call.get_integer("groups", 1)),
        group_size(axes.inner / group_count),
        sums_stride_(round_up(2 * axes.inner, cache_line_floats)) {
    call.require(axes.inner % group_count == 0, "'groups' is ", group_count, ", expected a divisor of the ",
                 axes.inner, " channels of 'x'");
    // A part has enough rows to amortize its setup, and few enough for accurate sums.
    const Index max_part_row_count = std::max<Index>(32768 / axes.inner, 64);
    for (Index sample = 0; sample < axes.outer; ++sample) {
      first_parts_.push_back(std::ssize(parts_));
      const auto partition =
          Partition::create_with_max_chunk_size(axes.get_length(sample), max_part_row_count);
      for (Index chunk = 0; chunk < partition.chunk_count(); ++chunk) {
        const Index start = axes.get_start(sample);
        parts_.push_back({sample, {start + partition[chunk].begin, start + partition[chunk].end}});
      }
    }
    first_parts_.push_back(std::ssize(parts_));
    sums_offset_ = call.reserve_shared(checked_multiply(std::ssize(parts_), sums_stride_));
    call.reserve_scratch(block_count * block.padded_size());
    const double cycles =
        5.0 * static_cast<double>(x.size()) / lanes + 8.0 * static_cast<double>(axes.outer * axes.inner);
    // With enough samples to balance the threads, both passes run on a sample while it is in cache.
    is_fused_ = axes.outer >= 4 * Index{call.threading.thread_count};
    const Index item_count = is_fused_ ? axes.outer : std::ssize(parts_);
    parallel_range_ = call.create_parallel_range(item_count, cycles / static_cast<double>(item_count));
  }

  Axes axes;
  ChannelBlock block;
  Index group_count;
  Index group_size;

  float* get_block(float* scratch, Index index) const { return scratch + index * block.padded_size(); }

  // Calls bind_terms(sample, scratch) for a function that adds the terms at (offset, index in the block,
  // access) to two sums. Then calls bind_map(sample, is first part, sums, scratch) for a function that stores
  // the result there. `sums` is two rows of channels. The functions may use the first four blocks of
  // `scratch`.
  template <class BindTerms, class BindMap>
  void run(Context& context, const BindTerms& bind_terms, const BindMap& bind_map) const {
    const auto sum_parts = [&](Range parts, float* scratch) {
      for (Index part = parts.begin; part < parts.end; ++part) {
        sum_part(parts_[part].rows, bind_terms(parts_[part].sample, scratch), get_sums(context, part),
                 scratch);
      }
    };
    const auto map_parts = [&](Range parts, float* scratch) {
      for (Index part = parts.begin; part < parts.end;) {
        const Index sample = parts_[part].sample;
        const Range sample_parts{first_parts_[sample], first_parts_[sample + 1]};
        const Index end = std::min(parts.end, sample_parts.end);
        float* sums = get_block(scratch, 4);
        sum_columns(get_sums(context, sample_parts.begin), sums_stride_, sample_parts.size(), 2 * axes.inner,
                    sums, false);
        map_rows({parts_[part].rows.begin, parts_[end - 1].rows.end},
                 bind_map(sample, part == sample_parts.begin, sums, scratch));
        part = end;
      }
    };
    if (!is_fused_) {
      parallel_range_.run(context, sum_parts);
      parallel_range_.run(context, map_parts);
      return;
    }
    parallel_range_.run(context, [&](Range samples, float* scratch) {
      for (Index sample = samples.begin; sample < samples.end; ++sample) {
        sum_parts({first_parts_[sample], first_parts_[sample + 1]}, scratch);
        map_parts({first_parts_[sample], first_parts_[sample + 1]}, scratch);
      }
    });
  }

  // Writes the total over all parts of the sums `row`, which is 0 or 1.
  void sum_all_parts(const Context& context, Index row, float* totals) const {
    sum_columns(get_sums(context, 0) + row * axes.inner, sums_stride_, std::ssize(parts_), axes.inner, totals,
                false);
  }

  // Fills a block with values[group * stride] for the group of each channel.
  const float* broadcast_groups(const float* values, Index stride, float* block_values) const {
    for (Index group = 0; group < group_count; ++group) {
      fill_floats(block_values + group * group_size, group_size, values[group * stride]);
    }
    block.broadcast_channels(block_values, block_values);
    return block_values;
  }

 private:
  float* get_sums(const Context& context, Index part) const {
    return context.shared + sums_offset_ + part * sums_stride_;
  }

  template <class AddTerms>
  void sum_part(Range rows, const AddTerms add_terms, float* sums, float* scratch) const {
    float* const first_sums = get_block(scratch, 4);
    float* const second_sums = get_block(scratch, 5);
    zero_floats(first_sums, 2 * block.padded_size());
    const auto add_blocks = [&]<int Count>(Index offset, Index width) FASTNN_INLINE_LAMBDA {
      for_each_vector(width, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
        Vector first = FullAccess::load(first_sums + index);
        Vector second = FullAccess::load(second_sums + index);
        for (int block_index = 0; block_index < Count; ++block_index) {
          add_terms(offset + block_index * width + index, index, access, first, second);
        }
        FullAccess::store(first_sums + index, first);
        FullAccess::store(second_sums + index, second);
      });
    };
    constexpr int unroll_count = 4;
    const Index block_size = block.size;
    const Index end = rows.end * axes.inner;
    Index offset = rows.begin * axes.inner;
    for (; end - offset >= unroll_count * block_size; offset += unroll_count * block_size) {
      add_blocks.template operator()<unroll_count>(offset, block_size);
    }
    for (; offset < end; offset += block_size) {
      add_blocks.template operator()<1>(offset, std::min(block_size, end - offset));
    }
    block.sum_channels(first_sums, sums);
    block.sum_channels(second_sums, sums + axes.inner);
  }

  template <class Map>
  void map_rows(Range rows, const Map map) const {
    const Index block_size = block.size;
    const Index end = rows.end * axes.inner;
    for (Index offset = rows.begin * axes.inner; offset < end; offset += block_size) {
      for_each_vector(std::min(block_size, end - offset), [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
        map(offset + index, index, access);
      });
    }
  }

  Index sums_stride_;
  Index sums_offset_ = 0;
  std::vector<Part> parts_;
  std::vector<Index> first_parts_;  // of each sample, and then the part count
  bool is_fused_ = false;
  ParallelRange parallel_range_;
};

// Returns the mean and the variance of `channel_count` channels. `sums` and `squares` are those of the
// deviations from `origins` over `row_count` rows.
std::pair<double, double> merge_channel_moments(const float* origins, const float* sums, const float* squares,
                                                Index channel_count, Index row_count) {
  const double inverse_row_count = 1 / static_cast<double>(row_count);
  double mean = 0;  // relative to the first origin
  double mean_square = 0;
  for (Index channel = 0; channel < channel_count; ++channel) {
    const double origin = static_cast<double>(origins[channel]) - origins[0];
    const double deviation = sums[channel] * inverse_row_count;
    mean += origin + deviation;
    mean_square += squares[channel] * inverse_row_count + origin * (origin + 2 * deviation);
  }
  mean /= static_cast<double>(channel_count);
  return {origins[0] + mean, std::max(mean_square / static_cast<double>(channel_count) - mean * mean, 0.0)};
}

// The sums are of deviations from the sample's first row, so a large mean loses no precision.
Kernel create_group_norm_kernel(Call& call) {
  const In x = call.input("x");
  const GroupNormPlan plan(call, x);
  const Index channel_count = plan.axes.inner;
  const In weight = call.input("weight", channel_count);
  const In bias = call.input("bias", channel_count);
  const Out y = call.output("y", x.size());
  const Out statistics = call.optional_output("statistics", 2 * plan.axes.outer * plan.group_count);
  return [=, epsilon = call.get_float("epsilon")](Context& context) {
    const auto get_first_row = [&](Index sample) {
      return x.data() + plan.axes.get_start(sample) * channel_count;
    };
    const auto bind_terms = [&](Index sample, float* origins) {
      plan.block.broadcast_channels(get_first_row(sample), origins);
      return [origins, source = x.data()](Index offset, Index index, auto access, Vector& sum, Vector& square)
                 FASTNN_INLINE_LAMBDA {
                   const Vector deviation = access.load(source + offset) - access.load(origins + index);
                   sum += deviation;
                   square = xsimd::fma(deviation, deviation, square);
                 };
    };
    const auto bind_map = [&](Index sample, bool is_first_part, const float* sums, float* scratch) {
      float* means = plan.get_block(scratch, 0);
      float* scales = plan.get_block(scratch, 1);
      float* shifts = plan.get_block(scratch, 2);
      for (Index group = 0; group < plan.group_count; ++group) {
        const Index first = group * plan.group_size;
        const auto [precise_mean, variance] =
            merge_channel_moments(get_first_row(sample) + first, sums + first, sums + channel_count + first,
                                  plan.group_size, plan.axes.get_length(sample));
        const auto mean = static_cast<float>(precise_mean);
        const auto scale = static_cast<float>(1 / std::sqrt(variance + epsilon));
        for_each_vector({first, first + plan.group_size}, [&](Index channel, auto access) {
          access.store(means + channel, Vector(mean));
          access.store(scales + channel, access.load(weight.data() + channel) * Vector(scale));
        });
        if (statistics && is_first_part) {
          statistics.data()[2 * (sample * plan.group_count + group)] = mean;
          statistics.data()[2 * (sample * plan.group_count + group) + 1] = scale;
        }
      }
      plan.block.broadcast_channels(means, means);
      plan.block.broadcast_channels(scales, scales);
      plan.block.broadcast_channels(bias.data(), shifts);
      return [means, scales, shifts, source = x.data(), destination = y.data()](
                 Index offset, Index index, auto access) FASTNN_INLINE_LAMBDA {
        const Vector centered = access.load(source + offset) - FullAccess::load(means + index);
        access.store(destination + offset, xsimd::fma(centered, FullAccess::load(scales + index),
                                                      FullAccess::load(shifts + index)));
      };
    };
    plan.run(context, bind_terms, bind_map);
  };
}

// The sums are of upstream and of upstream * z.
Kernel create_group_norm_gradient_kernel(Call& call) {
  const In x = call.input("x");
  const GroupNormPlan plan(call, x);
  const Index channel_count = plan.axes.inner;
  const In upstream = call.input("upstream", x.size());
  const In weight = call.input("weight", channel_count);
  const In statistics = call.input("statistics", 2 * plan.axes.outer * plan.group_count);
  const Out input_gradient = call.output("x", x.size());
  const Out weight_gradient = call.optional_output("weight", channel_count);
  const Out bias_gradient = call.optional_output("bias", channel_count);
  return [=](Context& context) {
    const auto get_statistics = [&](Index sample) {
      return statistics.data() + 2 * sample * plan.group_count;
    };
    const auto bind_terms = [&](Index sample, float* scratch) {
      return [means = plan.broadcast_groups(get_statistics(sample), 2, plan.get_block(scratch, 0)),
              scales = plan.broadcast_groups(get_statistics(sample) + 1, 2, plan.get_block(scratch, 1)),
              source = x.data(), gradients = upstream.data()](
                 Index offset, Index index, auto access, Vector& sum, Vector& product) FASTNN_INLINE_LAMBDA {
        const Vector gradient = access.load(gradients + offset);
        const Vector centered = access.load(source + offset) - access.load(means + index);
        sum += gradient;
        product = xsimd::fma(gradient, centered * access.load(scales + index), product);
      };
    };
    const auto bind_map = [&](Index sample, bool /*is_first_part*/, const float* sums, float* scratch) {
      float* gains = plan.get_block(scratch, 1);
      float* offsets = plan.get_block(scratch, 2);
      float* slopes = plan.get_block(scratch, 3);
      const float inverse_count = 1 / static_cast<float>(plan.group_size * plan.axes.get_length(sample));
      for (Index group = 0; group < plan.group_count; ++group) {
        const Index first = group * plan.group_size;
        const float scale = get_statistics(sample)[2 * group + 1];
        const float offset =
            dot_product(weight.data() + first, sums + first, plan.group_size) * inverse_count * scale;
        const float slope =
            dot_product(weight.data() + first, sums + channel_count + first, plan.group_size) *
            inverse_count * scale * scale;
        for_each_vector({first, first + plan.group_size}, [&](Index channel, auto access) {
          access.store(gains + channel, access.load(weight.data() + channel) * Vector(scale));
          access.store(offsets + channel, Vector(offset));
          access.store(slopes + channel, Vector(slope));
        });
      }
      for (float* coefficients : {gains, offsets, slopes}) {
        plan.block.broadcast_channels(coefficients, coefficients);
      }
      return [gains, offsets, slopes, means = plan.broadcast_groups(get_statistics(sample), 2, scratch),
              source = x.data(), gradients = upstream.data(), destination = input_gradient.data()](
                 Index offset, Index index, auto access) FASTNN_INLINE_LAMBDA {
        const Vector centered = access.load(source + offset) - FullAccess::load(means + index);
        const Vector projection =
            xsimd::fma(centered, FullAccess::load(slopes + index), FullAccess::load(offsets + index));
        access.store(destination + offset, xsimd::fms(access.load(gradients + offset),
                                                      FullAccess::load(gains + index), projection));
      };
    };
    plan.run(context, bind_terms, bind_map);
    if (bias_gradient) {
      plan.sum_all_parts(context, 0, bias_gradient.data());
    }
    if (weight_gradient) {
      plan.sum_all_parts(context, 1, weight_gradient.data());
    }
  };
}

}  // namespace

void add_group_norm_kernels(Registry& registry) {
  registry["group_norm"] = create_group_norm_kernel;
  registry["group_norm_gradient"] = create_group_norm_gradient_kernel;
}

}  // namespace fastnn::FASTNN_ISA
