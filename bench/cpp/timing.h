// Registers kernel calls with Google Benchmark.
#pragma once

#include "fixture.h"

namespace fastnn::bench {

// Registers `calls` as one benchmark. It reports the FLOP/s of the direct algorithm and their percentage of
// the peak or, for kernels without a GEMM, the bytes read and written.
void register_calls(const std::string& name, const std::vector<NamedCall>& calls);

}  // namespace fastnn::bench
