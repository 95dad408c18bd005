// The mean and biased variance of each channel over all rows of a row-major (rows, channels) tensor.
#pragma once

#include "core/kernel.h"
#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

// Consecutive rows that are processed as one block, so that rows with few channels fill complete vectors.
struct ChannelBlock {
  Index channel_count;
  Index size;  // floats per block

  explicit ChannelBlock(Index channel_count);

  Index padded_size() const { return round_up(size, lanes); }
  // Copies the per-channel `values` to each row of `block_values`.
  void broadcast_channels(const float* values, float* block_values) const;
  // Sums the rows of `block_values` for each channel.
  void sum_channels(const float* block_values, float* sums) const;
};

// Computes the outputs "mean" and "variance", if the call has them, from partial sums.
//
// Each part sums deviations from its first row, so a large mean loses no precision. The partition into parts
// must depend only on shapes.
class BatchStatistics {
 public:
  BatchStatistics() = default;
  BatchStatistics(Call& call, Index channel_count, Index part_count);

  explicit operator bool() const { return static_cast<bool>(mean_); }
  Index scratch_size() const { return mean_ ? 3 * block_.padded_size() : 0; }

  // Computes the sums of `part` from `row_count` contiguous rows. `scratch` holds `scratch_size()` floats.
  void accumulate_part(const Context& context, Index part, const float* values, Index row_count,
                       float* scratch) const;
  void reduce_parts(Context& context) const;

 private:
  float* get_part(const Context& context, Index part) const {
    return context.shared + offset_ + part * stride_;
  }

  Out mean_;
  Out variance_;
  ChannelBlock block_{1};
  Index part_count_ = 0;
  Index stride_ = 0;
  Index offset_ = 0;
  ParallelRange parallel_range_;
};

}  // namespace fastnn::FASTNN_ISA
