#include "peak_flops.h"

#include <benchmark/benchmark.h>

#include <chrono>
#include <utility>

#include "runtime/dispatch.h"

namespace fastnn::bench {
namespace {

constexpr int chain_count = 12;  // exceeds FMA latency times FMA units on any current core
constexpr Index iteration_count = 10'000'000;

using Floats4 = float __attribute__((vector_size(16)));
using Floats8 = float __attribute__((vector_size(32)));
using Floats16 = float __attribute__((vector_size(64)));

template <class Floats, int... Chain>
[[gnu::always_inline]] inline float run_fma_chains(float seed, std::integer_sequence<int, Chain...>) {
  const Floats factor = Floats{} + seed;
  Floats sums[] = {(Floats{} + static_cast<float>(Chain))...};  // NOLINT(*-avoid-c-arrays)
  for (Index iteration = 0; iteration < iteration_count; ++iteration) {
    ((sums[Chain] = sums[Chain] * factor + factor), ...);
  }
  return (sums[Chain][0] + ...) + (sums[Chain] + ...)[sizeof(Floats) / sizeof(float) - 1];
}

constexpr auto chain_indices = std::make_integer_sequence<int, chain_count>();

#ifdef __x86_64__
[[gnu::target("avx512f")]] float run_avx512_chains(float seed) {
  return run_fma_chains<Floats16>(seed, chain_indices);
}
[[gnu::target("avx2,fma")]] float run_avx2_chains(float seed) {
  return run_fma_chains<Floats8>(seed, chain_indices);
}
#endif

float dispatch_fma_chains(Index lanes, float seed) {
#ifdef __x86_64__
  if (lanes > 4) {
    return lanes == 16 ? run_avx512_chains(seed) : run_avx2_chains(seed);
  }
#endif
  return run_fma_chains<Floats4>(seed, chain_indices);
}

double measure_peak_flops() {
  const int thread_count = get_threading().thread_count;
  const Index lanes = get_active_isa().lanes;
  double max_flops = 0;
  for (int attempt = 0; attempt < 20; ++attempt) {
    const auto start_time = std::chrono::steady_clock::now();
#pragma omp parallel num_threads(thread_count) default(none) shared(lanes)
    {
      float seed = 0.5F;
      benchmark::DoNotOptimize(seed);
      benchmark::DoNotOptimize(dispatch_fma_chains(lanes, seed));
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start_time;
    max_flops =
        std::max(max_flops, static_cast<double>(iteration_count * chain_count * lanes * thread_count) * 2 /
                                seconds.count());
  }
  return max_flops;
}

}  // namespace

double get_peak_flops() {
  static const double peak = measure_peak_flops();
  return peak;
}

}  // namespace fastnn::bench
