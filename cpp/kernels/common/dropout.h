// Dropout, as its own kernel and as the work fused into others. Both compute the same bits.
//
// A sample is one index of a tensor's first axis. A random number is a function of the seed, the attribute
// "stream", the step, the sample and the index in the sample.
#pragma once

#include <cmath>

#include "core/kernel.h"
#include "simd/math.h"
#include "simd/random.h"

namespace fastnn::FASTNN_ISA {

// The random keys of the samples of a tensor.
class SampleKeys {
 public:
  SampleKeys() = default;
  SampleKeys(const Call& call, Out tensor)
      : stream_(static_cast<std::uint64_t>(call.get_integer("stream", 0))),
        sample_count_(tensor.shape().empty() ? 1 : tensor.shape()[0]),
        sample_size_(tensor.size() / sample_count_) {}

  Index sample_count() const { return sample_count_; }
  Index sample_size() const { return sample_size_; }

  std::uint64_t get_key(const Context& context, Index sample) const {
    return hash_random_key(
        {hash_random_key({context.seed, stream_, context.step}) + static_cast<std::uint64_t>(sample)});
  }

  // Calls body(offset, access, key, index in the sample) for each vector of `offsets`, which are in one
  // sample.
  template <class Body>
  FASTNN_INLINE void for_each_vector_in_sample(const Context& context, Range offsets, const Body body) const {
    const Index sample = offsets.begin / sample_size_;
    for_each_vector(offsets, [body, key = get_key(context, sample), origin = sample * sample_size_](
                                 Index offset, auto access)
                                 FASTNN_INLINE_LAMBDA { body(offset, access, key, offset - origin); });
  }

 private:
  std::uint64_t stream_ = 0;
  Index sample_count_ = 1;
  Index sample_size_ = 1;
};

// Zeroes each value with the probability "rate", and scales the others by 1 / (1 - rate).
class DropoutFunction {
 public:
  DropoutFunction() = default;
  explicit DropoutFunction(const Call& call) {
    const float rate = call.get_float("rate");
    call.require(rate >= 0 && rate <= 1, "'rate' is ", rate, ", expected a number in [0, 1]");
    scale_ = 1 / (1 - rate);
    threshold_ = static_cast<std::int32_t>(std::ceil(rate * random_integer_limit));
  }

  // `values` start at `index` in the sample of `key`.
  FASTNN_INLINE Vector operator()(Vector values, std::uint64_t key, Index index) const {
    const auto is_dropped = generate_random_integers(key, index) < RandomIntegers(threshold_);
    return zero_where(xsimd::batch_bool_cast<float>(is_dropped), values * Vector(scale_));
  }

 private:
  float scale_ = 1;
  std::int32_t threshold_ = 0;
};

}  // namespace fastnn::FASTNN_ISA
