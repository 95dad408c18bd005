// In the precision bfloat16, a GEMM-based kernel rounds both operands to pairs of bfloat16 values.
#pragma once

#include "core/kernel.h"
#include "gemm/bfloat16_pairs.h"
#include "simd/bfloat16.h"

namespace fastnn::FASTNN_ISA {

inline bool uses_bfloat16(const Call& call) {
  const bool is_paired = call.get_precision() == Precision::bfloat16;
  call.require(!is_paired || has_bfloat16(),
               "the precision is bfloat16, expected float32 because this CPU has no bfloat16 instructions");
  return is_paired;
}

// Returns the input "packed" as `float_count` floats, each of which is two bfloat16 values if `is_paired`.
inline In get_packed_input(const Call& call, Index float_count, bool is_paired) {
  return is_paired ? call.input<BFloat16>("packed", 2 * float_count).reinterpret_as<const float>()
                   : call.input("packed", float_count);
}

// Like `get_packed_input`, for the output of a packing kernel.
inline Out get_packed_output(const Call& call, Index float_count, bool is_paired) {
  return is_paired ? call.output<BFloat16>("packed", 2 * float_count).reinterpret_as<float>()
                   : call.output("packed", float_count);
}

}  // namespace fastnn::FASTNN_ISA
