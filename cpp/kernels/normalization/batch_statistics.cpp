// mean = sum(x) / R and variance = sum((x - mean)^2) / R, over the rows of a row-major x (R, channels).
#include "kernels/normalization/batch_statistics.h"

#include <numeric>

#include "base/buffer.h"
#include "simd/math.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {

ChannelBlock::ChannelBlock(Index channel_count) : channel_count(channel_count), size(channel_count) {
  // From this size on, a block's masked tail and loop overhead are negligible.
  constexpr Index min_block_size = 8 * lanes;
  if (channel_count < min_block_size) {
    size = round_up(min_block_size, std::lcm(channel_count, lanes));
  }
}

void ChannelBlock::broadcast_channels(const float* values, float* block_values) const {
  for (Index index = 0; index < size; index += channel_count) {
    copy_floats(values, block_values + index, channel_count);
  }
}

void ChannelBlock::sum_channels(const float* block_values, float* sums) const {
  sum_columns(block_values, channel_count, size / channel_count, channel_count, sums, false);
}

// A part is stored as its row count, then three arrays: its first row, the sums of deviations from that row,
// and the sums of squared deviations.
BatchStatistics::BatchStatistics(Call& call, Index channel_count, Index part_count)
    : mean_(call.optional_output("mean", channel_count)),
      variance_(mean_ ? call.output("variance", channel_count) : Out()),
      block_(channel_count),
      part_count_(part_count),
      stride_(round_up(1 + 3 * channel_count, cache_line_floats)) {
  if (mean_) {
    offset_ = call.reserve_shared(checked_multiply(part_count, stride_));
    parallel_range_ = call.create_parallel_range(
        channel_count, 12.0 * static_cast<double>(part_count) / lanes, cache_line_floats);
  }
}

void BatchStatistics::accumulate_part(const Context& context, Index part, const float* values,
                                      Index row_count, float* scratch) const {
  const ChannelBlock block = block_;
  float* const origins = scratch;
  float* const sums = origins + block.padded_size();
  float* const squares = sums + block.padded_size();
  zero_floats(sums, 2 * block.padded_size());
  block.broadcast_channels(values, origins);
  const auto accumulate_blocks = [&]<int Count>(const float* source, Index width) FASTNN_INLINE_LAMBDA {
    for_each_vector(width, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
      Vector sum = FullAccess::load(sums + index);
      Vector square = FullAccess::load(squares + index);
      for (int block_index = 0; block_index < Count; ++block_index) {
        const Vector deviation =
            access.load(source + block_index * width + index) - access.load(origins + index);
        sum += deviation;
        square = xsimd::fma(deviation, deviation, square);
      }
      FullAccess::store(sums + index, sum);
      FullAccess::store(squares + index, square);
    });
  };
  constexpr int unroll_count = 4;
  const float* const end = values + row_count * block.channel_count;
  for (; end - values >= unroll_count * block.size; values += unroll_count * block.size) {
    accumulate_blocks.operator()<unroll_count>(values, block.size);
  }
  while (values < end) {
    const Index width = std::min(block.size, end - values);
    accumulate_blocks.operator()<1>(values, width);
    values += width;
  }
  float* const destination = get_part(context, part);
  destination[0] = static_cast<float>(row_count);
  copy_floats(origins, destination + 1, block.channel_count);
  block.sum_channels(sums, destination + 1 + block.channel_count);
  block.sum_channels(squares, destination + 1 + 2 * block.channel_count);
}

// Merges the parts' means and squared deviations one by one (Chan, Golub and LeVeque).
void BatchStatistics::reduce_parts(Context& context) const {
  if (!mean_) {
    return;
  }
  const Index channel_count = block_.channel_count;
  parallel_range_.run(context, [&](Range range, float*) {
    for_each_vector(range, [&](Index index, auto access) {
      const Vector origin = access.load(get_part(context, 0) + 1 + index);
      Vector mean(0.0F);  // relative to `origin`
      Vector squares(0.0F);
      float total_row_count = 0;
      for (Index part = 0; part < part_count_; ++part) {
        const float row_count = *get_part(context, part);
        const float* source = get_part(context, part) + 1 + index;
        const Vector sum = access.load(source + channel_count);
        const Vector offset = sum * Vector(1 / row_count);
        const Vector delta = (access.load(source) - origin) + offset - mean;
        const float part_fraction = row_count / (total_row_count + row_count);
        squares += xsimd::fma(delta * Vector(total_row_count * part_fraction), delta,
                              xsimd::fnma(sum, offset, access.load(source + 2 * channel_count)));
        mean = xsimd::fma(delta, Vector(part_fraction), mean);
        total_row_count += row_count;
      }
      access.store(mean_.data() + index, origin + mean);
      access.store(variance_.data() + index, divide(relu(squares), Vector(total_row_count)));
    });
  });
}

}  // namespace fastnn::FASTNN_ISA
