// Mixup (Zhang et al. 2018), for contiguous tensors whose first axis has N rows:
//
//     mixup_weight   y = max(t, 1 - t), for one sample t of Beta(alpha, alpha)
//     mixup          y[n] = weight * x[n] + (1 - weight) * x[(n + shift) % N]
//
// `shift` is uniform in [1, N), and a function of the seed, the attribute "stream", the step and N.
// "transposed" negates it. Without the input "weight", y[n] is a copy of the second row. y is overwritten.
#include <numbers>

#include "kernels/common/axes.h"
#include "kernels/common/dropout.h"
#include "kernels/image/random_draws.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Returns the logarithm of a sample of Gamma(alpha), which does not underflow for a small `alpha`. It is a
// sample of Gamma(alpha + 1), by Marsaglia and Tsang's method, times a uniform number to the power 1 / alpha.
double draw_log_gamma(RandomDraws& draws, double alpha) {
  const double scale = alpha + 2.0 / 3;
  while (true) {
    const double radius = std::sqrt(-2 * std::log(draws.draw_uniform()));
    const double normal = radius * std::cos(2 * std::numbers::pi * draws.draw_uniform());
    const double root = 1 + normal / std::sqrt(9 * scale);
    const double cube = root * root * root;
    if (cube > 0 &&
        std::log(draws.draw_uniform()) < normal * normal / 2 + scale * (1 - cube + std::log(cube))) {
      return std::log(scale * cube) + std::log(draws.draw_uniform()) / alpha;
    }
  }
}

Kernel create_mixup_weight_kernel(Call& call) {  // NOLINT(misc-const-correctness): the registry's signature
  const Out y = call.output("y", 1);
  const float alpha = call.get_float("alpha");
  call.require(alpha > 0 && alpha <= 1e6F, "'alpha' is ", alpha, ", expected a number in (0, 1e6]");
  return [=, keys = SampleKeys(call, y)](Context& context) {
    RandomDraws draws(keys.get_key(context, 0));
    const double first = draw_log_gamma(draws, alpha);
    const double second = draw_log_gamma(draws, alpha);
    *y.data() = static_cast<float>(1 / (1 + std::exp(-std::abs(first - second))));
  };
}

Kernel create_mixup_kernel(Call& call) {
  const In x = call.input("x");
  const In weight = call.optional_input("weight", 1);
  const Out y = call.output("y", x.size());
  const SampleKeys keys(call, y);
  const Index row_count = keys.sample_count();
  const Index row_size = keys.sample_size();
  const ParallelRange parallel_range =
      call.create_parallel_range(row_count, 2 * estimate_copy_cycles(row_size));
  return [=, is_transposed = call.get_flag("transposed")](Context& context) {
    const Index shift =
        1 + RandomDraws(keys.get_key(context, 0)).draw_index(std::max<Index>(row_count - 1, 1));
    parallel_range.run(context, [&](Range rows, float*) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const float* partner =
            x.data() + (row + (is_transposed ? row_count - shift : shift)) % row_count * row_size;
        float* destination = y.data() + row * row_size;
        if (!weight) {
          copy_span(partner, destination, row_size);
          continue;
        }
        for_each_vector(
            row_size, [=, source = x.data() + row * row_size, partner_weight = Vector(1 - *weight.data())](
                          Index index, auto access) FASTNN_INLINE_LAMBDA {
              const Vector value = access.load(source + index);
              access.store(destination + index,
                           xsimd::fma(access.load(partner + index) - value, partner_weight, value));
            });
      }
    });
  };
}

}  // namespace

void add_mixup_kernels(Registry& registry) {
  registry["mixup_weight"] = create_mixup_weight_kernel;
  registry["mixup"] = create_mixup_kernel;
}

}  // namespace fastnn::FASTNN_ISA
