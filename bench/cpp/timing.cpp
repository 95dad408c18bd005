#include "timing.h"

#include <benchmark/benchmark.h>

#include "peak_flops.h"

namespace fastnn::bench {
namespace {

void run_benchmark(benchmark::State& state, const std::vector<NamedCall>& calls) {
  // Small and positive, so that the values are also valid labels, optimizer coefficients and optimizer slots.
  Fixture fixture(calls, Storage::arena, 0.001F, 0.01F);
  const Program program(fixture.descriptor);
  std::vector<CallProfile> profile;
  fixture.run.profile = &profile;
  program.run(fixture.run);
  double flops = 0;
  for (const CallProfile& entry : profile) {
    flops += entry.flops;
  }
  const double peak = get_peak_flops();

  fixture.run.profile = nullptr;
  fixture.run.step_count = 10;  // in one parallel region, as in training
  while (state.KeepRunningBatch(fixture.run.step_count)) {
    program.run(fixture.run);
  }
  const auto create_rate_counter = [](double amount) {
    return benchmark::Counter(amount, benchmark::Counter::kIsIterationInvariantRate);
  };
  if (flops > 0) {
    state.counters["GFLOP"] = create_rate_counter(flops / 1e9);
    state.counters["%peak"] = create_rate_counter(100 * flops / peak);
  } else {
    state.counters["GB"] = create_rate_counter(fixture.byte_count / 1e9);
  }
}

}  // namespace

void register_calls(const std::string& name, const std::vector<NamedCall>& calls) {
  benchmark::RegisterBenchmark(name.c_str(), run_benchmark, calls)
      ->UseRealTime()
      ->Unit(benchmark::kMicrosecond);
}

}  // namespace fastnn::bench
