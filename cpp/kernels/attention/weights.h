// The elementwise arithmetic that turns attention scores into weights: the exponential, and dropout.
#pragma once

#include <cmath>

#include "kernels/attention/score_block.h"
#include "simd/math.h"
#include "simd/random.h"

namespace fastnn::FASTNN_ISA {

// Queries are multiplied by this, so that a weight is a power of two of its score.
inline float get_score_factor(const AttentionProblem& problem) {
  return problem.scale * std::numbers::log2e_v<float>;
}

// The scores of `Count` consecutive keys for one vector of queries.
template <int Count>
struct ScoreVectors {
  Vector values[Count];  // NOLINT(*-avoid-c-arrays): std::array drops vector alignment

  // Calls body(vector, index) for each vector.
  template <class Body>
  FASTNN_INLINE void for_each_key(const Body& body) {
#pragma GCC unroll 8
    for (int index = 0; index < Count; ++index) {
      body(values[index], index);
    }
  }

  // Sets each vector to 2 ** (score - maximum). That is exactly 0 for a difference below -126.5, and NaN for
  // NaN. The steps are interleaved, since one exponential is a chain of about 40 cycles.
  FASTNN_INLINE void compute_exponentials(const float* scores, Vector maximum) {
    // Adding 1.5 * 2^23 rounds to an integer, and 127 more makes the low bits a biased exponent.
    const Vector rounding_bias(0x1.8p23F + 127);
    ScoreVectors powers;
    ScoreVectors fractions;
    for_each_key([&](Vector& value, int index) FASTNN_INLINE_LAMBDA {
      const Vector x = xsimd::max(FullAccess::load(scores + index * score_stride) - maximum, Vector(-127.0F));
      const Vector biased = x + rounding_bias;
      powers.values[index] = xsimd::bitwise_cast<float>(xsimd::bitwise_cast<std::uint32_t>(biased) << 23);
      fractions.values[index] = x - (biased - rounding_bias);
      value = Vector(0.00132647272F);
    });
    // A minimax fit of 2 ** f for |f| <= 1 / 2, with a relative error of 1e-7.
#pragma GCC unroll 5
    for (const float coefficient : {0.00967151281F, 0.0555073374F, 0.240222421F, 0.693146978F, 1.0F}) {
      for_each_key([&](Vector& value, int index) FASTNN_INLINE_LAMBDA {
        value = xsimd::fma(value, fractions.values[index], Vector(coefficient));
      });
    }
    for_each_key([&](Vector& value, int index) FASTNN_INLINE_LAMBDA { value *= powers.values[index]; });
  }
};

// Calls body(first key, uninitialized `ScoreVectors`) for groups that cover [0, key_count).
template <class Body>
FASTNN_INLINE void for_each_key_group(Index key_count, const Body& body) {
  constexpr int group_size = 2;  // an exponential needs three registers, and its constants eight more
  Index key = 0;
  for (; key + group_size <= key_count; key += group_size) {
    ScoreVectors<group_size> group;
    body(key, group);
  }
  for (; key < key_count; ++key) {
    ScoreVectors<1> group;
    body(key, group);
  }
}

// Whether a weight is dropped is a function of the seed, the stream, the step, the sequence, the head, the
// query and the key. The backward pass evaluates it again.
class WeightDropout {
 public:
  WeightDropout(const AttentionProblem& problem, const Context& context, const ScoreBlock& block)
      : random_key_(hash_random_key({context.seed, problem.stream, context.step,
                                     static_cast<std::uint64_t>(block.sequence),
                                     static_cast<std::uint64_t>(block.head)})),
        first_counter_(block.keys.begin * counters_per_key + block.queries.begin),
        threshold_(static_cast<std::int32_t>(std::ceil(problem.dropout_rate * random_integer_limit))) {}

  // `key` and `query`, which is that of the first lane, are relative to the block.
  FASTNN_INLINE Vector drop_values(Index key, Index query, Vector values) const {
    const RandomIntegers samples =
        generate_random_integers(random_key_, first_counter_ + key * counters_per_key + query);
    return zero_where(xsimd::batch_bool_cast<float>(samples < RandomIntegers(threshold_)), values);
  }

 private:
  // Counters have 32 bits. This is odd, so that in a longer sequence no query or key repeats its own numbers.
  static constexpr Index counters_per_key = 65537;

  std::uint64_t random_key_;
  Index first_counter_;
  std::int32_t threshold_;
};

// Has the interface of `WeightDropout`.
struct NoWeightDropout {
  FASTNN_INLINE static Vector drop_values(Index /*key*/, Index /*query*/, Vector values) { return values; }
};

}  // namespace fastnn::FASTNN_ISA
