// Evaluates the size table for one step.
#pragma once

#include "runtime/program_descriptor.h"

namespace fastnn {

// The limit for one tensor, since random kernels count positions in 32 bits. A feed's array has no limit.
constexpr Index max_tensor_size = (Index{1} << 31) - 1;

std::vector<Size> evaluate_sizes(const std::vector<SizeExpression>& expressions,
                                 const std::vector<Size>& variables);

// Returns a tensor that has its shape but no data yet.
Tensor create_tensor(const TensorDescriptor& descriptor, const std::vector<Size>& sizes);

}  // namespace fastnn
