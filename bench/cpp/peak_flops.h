#pragma once

namespace fastnn::bench {

// Returns the FLOP/s of independent FMAs in registers, with the kernels' vector width and thread count.
double get_peak_flops();

}  // namespace fastnn::bench
