// Samples that are a function of the seed, the attribute "stream", the step and the index in y.
//
//     uniform       y[i] is uniform in [low, high)
//     categorical   y[r, s] = c with the probability softmax(logits[r])[c], as a float
//
// logits is (rows, classes) and y is (rows, samples), both row-major. y is overwritten.
#include "base/buffer.h"
#include "kernels/common/dropout.h"
#include "kernels/normalization/softmax.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

Kernel create_uniform_kernel(Call& call) {
  constexpr Index block_size = 1024;  // samples for each key, which amortizes its hash
  const Out y = call.output("y");
  const SampleKeys keys(call, y);
  const float low = call.get_float("low");
  const float high = call.get_float("high");
  const ParallelRange parallel_range = call.create_parallel_range(y.size(), 8.0 / lanes, block_size);
  return [=](Context& context) {
    parallel_range.run(context, [&](Range range, float*) {
      const Vector offset(low);
      const Vector width(high - low);
      for (Index first = range.begin; first < range.end; first += block_size) {
        for_each_vector(std::min(block_size, range.end - first),
                        [=, key = keys.get_key(context, first / block_size), destination = y.data() + first,
                         limit = Vector(high)](Index index, auto access) FASTNN_INLINE_LAMBDA {
                          // A sample may round up to `high`.
                          const Vector sample = xsimd::fma(generate_uniform(key, index), width, offset);
                          access.store(destination + index, xsimd::select(sample < limit, sample, offset));
                        });
      }
    });
  };
}

// The inverse cumulative distribution function of one row of logits, in scratch memory.
class InverseDistribution {
 public:
  static Index get_scratch_size(Index class_count) {
    return round_up(class_count, block_size) + 2 * ceil_div(class_count, block_size);
  }

  InverseDistribution(const float* logits, Index class_count, float* scratch)
      : weights_(scratch),
        class_count_(class_count),
        totals_(reinterpret_cast<double*>(scratch + round_up(class_count, block_size)),
                ceil_div(class_count, block_size)) {
    const float maximum = find_row_maximum(logits, class_count);
    compute_shifted_exponentials(logits, class_count, maximum, scratch);
    double total = 0;
    for (Index first = 0; first < class_count; first += block_size) {
      total += sum_row(scratch + first, std::min(block_size, round_up(class_count, lanes) - first));
      totals_[first / block_size] = total;
    }
    require(total > 0, "ops.random_categorical: a row of logits has ",
            std::isinf(maximum) ? format_message("the maximum ", maximum) : "NaN",
            ", expected finite numbers or -inf, and at least one finite number");
  }

  // `quantile` is in [0, 1). The result never has a weight of zero.
  Index find_class(double quantile) const {
    const double target = quantile * totals_.back();
    const Index block = std::upper_bound(totals_.begin(), totals_.end() - 1, target) - totals_.begin();
    const Index first = block * block_size;
    const auto remainder = static_cast<float>(target - (block > 0 ? totals_[block - 1] : 0));
    Index result = first;
    float sum = 0;
    for (Index index = first; index < std::min(first + block_size, class_count_); ++index) {
      result = sum <= remainder && weights_[index] > 0 ? index : result;
      sum += weights_[index];
    }
    return result;
  }

 private:
  static constexpr Index block_size = 32;  // classes for each running total

  const float* weights_;
  Index class_count_;
  std::span<double> totals_;
};

Kernel create_categorical_kernel(Call& call) {
  constexpr double cycles_per_sample = 100;
  const In logits = call.input("logits");
  const Out y = call.output("y");
  const Index class_count = logits.column_count();
  const Index sample_count = y.column_count();
  call.require(y.row_count() == logits.row_count(), "'y' has ", y.row_count(), " rows, expected ",
               logits.row_count(), " to match 'logits'");
  const SampleKeys keys(call, y);
  const int thread_count =
      call.request_threads(static_cast<double>(y.row_count()) * estimate_softmax_cycles(class_count) +
                           static_cast<double>(y.size()) * cycles_per_sample);
  // One task for each thread, since tasks that share a row each compute its distribution.
  const ParallelRange parallel_range{Partition(y.size(), thread_count), thread_count};
  call.reserve_scratch(InverseDistribution::get_scratch_size(class_count));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range samples, float* scratch) {
      const std::uint64_t key = keys.get_key(context, 0);
      for (Index row = samples.begin / sample_count; row * sample_count < samples.end; ++row) {
        const InverseDistribution distribution(logits.data() + row * class_count, class_count, scratch);
        const Index end = std::min((row + 1) * sample_count, samples.end);
        for (Index sample = std::max(row * sample_count, samples.begin); sample < end; ++sample) {
          const std::uint64_t bits = hash_random_key({key, static_cast<std::uint64_t>(sample)}) >> 11U;
          y.data()[sample] = static_cast<float>(distribution.find_class(static_cast<double>(bits) * 0x1p-53));
        }
      }
    });
  };
}

}  // namespace

void add_sampling_kernels(Registry& registry) {
  registry["uniform"] = create_uniform_kernel;
  registry["categorical"] = create_categorical_kernel;
}

}  // namespace fastnn::FASTNN_ISA
