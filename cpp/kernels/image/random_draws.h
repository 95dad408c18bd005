// The few scalar random numbers that parameterize the augmentation of one image.
#pragma once

#include <cmath>
#include <string>

#include "core/kernel.h"
#include "simd/random.h"

namespace fastnn::FASTNN_ISA {

// The finite attributes "min_<name>" and "max_<name>".
struct UniformRange {
  double low;
  double high;

  UniformRange(double low, double high) : low(low), high(high) {}
  UniformRange(const Call& call, const std::string& name)
      : low(call.get_float("min_" + name)), high(call.get_float("max_" + name)) {
    call.require(std::isfinite(low) && std::isfinite(high) && low <= high, "the range of '", name, "' is [",
                 low, ", ", high, "], expected finite bounds in ascending order");
  }
};

// A sequence of numbers that depends only on `key`.
class RandomDraws {
 public:
  explicit RandomDraws(std::uint64_t key) : key_(key) {}

  // Returns a number in (0, 1).
  double draw_uniform() { return (static_cast<double>(draw_bits() >> 12U) + 0.5) * 0x1p-52; }
  double draw_uniform(const UniformRange& range) {
    return range.low + (range.high - range.low) * draw_uniform();
  }
  // Returns an integer in [0, count).
  Index draw_index(Index count) {
    return static_cast<Index>(draw_bits() % static_cast<std::uint64_t>(count));
  }

 private:
  std::uint64_t draw_bits() { return hash_random_key({key_, draw_count_++}); }

  std::uint64_t key_;
  std::uint64_t draw_count_ = 0;
};

}  // namespace fastnn::FASTNN_ISA
