#include "runtime/sizes.h"

namespace fastnn {
namespace {

Index apply_operator(SizeExpression::Kind kind, Index left, Index right) {
  switch (kind) {
    case SizeExpression::Kind::add:
      return left + right;
    case SizeExpression::Kind::subtract:
      return left - right;
    case SizeExpression::Kind::multiply:
      return checked_multiply(left, right);
    case SizeExpression::Kind::divide:
      require(right > 0, "the size ", left, " is divided by ", right, ", expected a positive divisor");
      return floor_div(left, right);
    default:
      return std::max(left, right);
  }
}

// The result starts with 0 and ends with the total.
std::vector<Index> compute_prefix_sums(const Size& values) {
  std::vector<Index> sums{0};
  for (const Index value : values) {
    sums.push_back(validate_size(sums.back() + value));
  }
  return sums;
}

Size evaluate_expression(const SizeExpression& expression, const std::vector<Size>& sizes,
                         const std::vector<Size>& variables) {
  using Kind = SizeExpression::Kind;
  if (expression.kind == Kind::constant || expression.kind == Kind::variable) {
    return expression.kind == Kind::constant ? Size{expression.left} : variables.at(expression.left);
  }
  const Size& left = sizes.at(expression.left);
  if (expression.kind == Kind::total) {
    return {compute_prefix_sums(left).back()};
  }
  const Size& right = sizes.at(expression.right);
  Size result(std::max(left.size(), right.size()));
  for (std::size_t row = 0; row < result.size(); ++row) {
    result[row] = apply_operator(expression.kind, left.at(left.size() > 1 ? row : 0),
                                 right.at(right.size() > 1 ? row : 0));
  }
  return result;
}

}  // namespace

std::vector<Size> evaluate_sizes(const std::vector<SizeExpression>& expressions,
                                 const std::vector<Size>& variables) {
  std::vector<Size> sizes;
  for (const SizeExpression& expression : expressions) {
    sizes.push_back(evaluate_expression(expression, sizes, variables));
    for (const Index value : sizes.back()) {
      validate_size(value);
    }
  }
  return sizes;
}

Tensor create_tensor(const TensorDescriptor& descriptor, const std::vector<Size>& sizes) {
  const auto is_positive = [](Index size) { return size > 0; };
  Tensor tensor{.shape = gather_sizes(descriptor.shape, sizes),
                .dtype = descriptor.dtype,
                .is_state = descriptor.storage == Storage::state};
  require(std::ranges::all_of(tensor.shape, is_positive), "an entry of 'tensors' has shape ", tensor.shape,
          ", expected every axis to have a positive size");
  tensor.size = count_elements(tensor.shape);
  if (tensor.size > max_tensor_size) {
    throw std::length_error(
        format_message("a tensor of shape ", tensor.shape, " would have ", tensor.size,
                       " elements, but the limit is 2**31 - 1: use a smaller batch, input or layer"));
  }
  if (descriptor.lengths >= 0) {
    const Size& lengths = sizes.at(descriptor.lengths);
    require(std::ranges::all_of(lengths, is_positive), "the sequence lengths are ", lengths,
            ", expected every length to be positive");
    tensor.starts = compute_prefix_sums(lengths);
    require(!tensor.shape.empty() && tensor.starts.back() == tensor.shape[0], "the sequence lengths sum to ",
            tensor.starts.back(), ", expected the size of axis 0 of shape ", tensor.shape);
  }
  return tensor;
}

}  // namespace fastnn
