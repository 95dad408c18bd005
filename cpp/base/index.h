// Index arithmetic, ranges, and their partition into chunks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>

namespace fastnn {

using Index = std::int64_t;

constexpr Index ceil_div(Index count, Index divisor) { return (count + divisor - 1) / divisor; }
constexpr Index round_up(Index count, Index multiple) { return ceil_div(count, multiple) * multiple; }

// Division that rounds towards minus infinity, as Python's does. `divisor` is positive.
constexpr Index floor_div(Index value, Index divisor) {
  return value / divisor - (value % divisor < 0 ? 1 : 0);
}

// The upper bound of every size, so that a few sizes can be added, or scaled to bytes, without overflow.
constexpr Index max_size = Index{1} << 48;

[[noreturn]] void throw_size_overflow(Index left, Index right);

// Returns `left * right`. Throws std::length_error if its magnitude exceeds `max_size`.
inline Index checked_multiply(Index left, Index right) {
  Index product = 0;
  if (__builtin_mul_overflow(left, right, &product) || product > max_size || product < -max_size) {
    throw_size_overflow(left, right);
  }
  return product;
}

inline Index validate_size(Index size) { return checked_multiply(size, 1); }

struct Range {
  Index begin = 0;
  Index end = 0;

  constexpr Index size() const { return end - begin; }
};

// Splits [0, count) into at most `max_chunk_count` nearly equal chunks that start at multiples of `grain`.
class Partition {
 public:
  Partition() = default;
  Partition(Index count, Index max_chunk_count, Index grain = 1)
      : count_(count),
        grain_(grain),
        chunk_count_(std::clamp<Index>(max_chunk_count, 1, std::max<Index>(ceil_div(count, grain), 1))),
        grains_per_chunk_(ceil_div(count, grain) / chunk_count_),
        long_chunk_count_(ceil_div(count, grain) % chunk_count_) {}

  // Returns the fewest chunks of at most `size_limit` items each, with that limit rounded up to `grain`.
  static Partition create_with_max_chunk_size(Index count, Index size_limit, Index grain = 1) {
    if (count <= size_limit) {  // saves the smallest GEMMs some divisions
      Partition single_chunk;
      single_chunk.count_ = single_chunk.grains_per_chunk_ = count;
      return single_chunk;
    }
    return {count, ceil_div(count, round_up(std::max<Index>(size_limit, 1), grain)), grain};
  }

  Index chunk_count() const { return chunk_count_; }
  Index max_chunk_size() const { return (*this)[0].size(); }
  Range operator[](Index chunk) const { return {get_chunk_start(chunk), get_chunk_start(chunk + 1)}; }

 private:
  Index get_chunk_start(Index chunk) const {
    return std::min(count_, (chunk * grains_per_chunk_ + std::min(chunk, long_chunk_count_)) * grain_);
  }

  Index count_ = 0;
  Index grain_ = 1;
  Index chunk_count_ = 1;
  Index grains_per_chunk_ = 0;
  Index long_chunk_count_ = 0;  // the leading chunks that have one more grain
};

}  // namespace fastnn
