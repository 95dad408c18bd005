// The optional operands that are fused into a kernel's output:
//
//     y = relu(sum + bias + addend), zeroed where mask <= 0
//
// The input "bias" has one element per column. The others are the call's fused epilogue, and have the shape
// of y.
#pragma once

#include "core/kernel.h"
#include "gemm/microkernel.h"
#include "simd/math.h"

namespace fastnn::FASTNN_ISA {

class EpilogueOperands {
 public:
  EpilogueOperands(const Call& call, Index size, Index column_count)
      : bias_(call.optional_input("bias", column_count)), fused_(call.get_epilogue(size)) {}

  // Whether the epilogue reads a tensor with the shape of y.
  bool has_full_size_operand() const { return fused_.addend || fused_.mask; }

  Epilogue get_epilogue() const {
    return {.bias = bias_.data(),
            .addend = fused_.addend.data(),
            .relu = fused_.has_relu,
            .mask = fused_.mask.data()};
  }

 private:
  In bias_;
  FusedEpilogue fused_;
};

// Applies `epilogue` to one vector, at `offset` in the output and `column` in its row.
template <class Access>
FASTNN_INLINE Vector apply_epilogue(const Epilogue& epilogue, Vector value, Index offset, Index column,
                                    Access access) {
  if (epilogue.bias != nullptr) {
    value += access.load(epilogue.bias + column);
  }
  if (epilogue.addend != nullptr) {
    value += access.load(epilogue.addend + offset);
  }
  if (epilogue.relu) {
    value = relu(value);
  }
  if (epilogue.mask != nullptr) {
    value = relu_gradient(value, access.load(epilogue.mask + offset));
  }
  return value;
}

// Applies `epilogue` to `count` sums and stores them at `offset` in `output`. `sums` is padded to full
// vectors.
FASTNN_INLINE void store_row(const Epilogue& epilogue, const float* sums, Index count, float* output,
                             Index offset) {
  for_each_vector(count, [&](Index column, auto access) FASTNN_INLINE_LAMBDA {
    access.store(output + offset + column,
                 apply_epilogue(epilogue, FullAccess::load(sums + column), offset + column, column, access));
  });
}

}  // namespace fastnn::FASTNN_ISA
