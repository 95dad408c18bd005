// Scans the caller's arrays for invalid values, in parallel.
#pragma once

#include "core/isa.h"

namespace fastnn {

// Returns the index in C order of the first invalid element of `array`, or -1. Every element must be finite
// in float32. If `limit` is positive, it must be an integer in [0, limit) or equal `ignored_value`. If
// `limit` is negative, it must be in [0, 1].
Index find_invalid(const ArrayView& array, Index limit, Index ignored_value);

}  // namespace fastnn
