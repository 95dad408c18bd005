// The element types of tensors, and the precision of matrix multiplications.
#pragma once

#include <array>
#include <concepts>

#include "base/index.h"

namespace fastnn {

// Kernels compute in float32 and int32. The other two are storage formats of packed weights.
enum class DType : std::uint8_t { float32, int32, int8, bfloat16 };

// The format of the operands of a GEMM. Sums are always accumulated in float32.
enum class Precision : std::uint8_t { float32, bfloat16 };

// The upper half of a float32.
enum class BFloat16 : std::uint16_t {};

// float32 represents every integer up to this magnitude, and rounds some larger ones to it.
constexpr Index max_exact_float_integer = Index{1} << 24;

constexpr Index get_item_bytes(DType dtype) {
  return std::array{4, 4, 1, 2}.at(static_cast<std::size_t>(dtype));
}

constexpr const char* get_dtype_name(DType dtype) {
  return std::array{"float32", "int32", "int8", "bfloat16"}.at(static_cast<std::size_t>(dtype));
}

template <class Element>
consteval DType get_dtype() {
  if constexpr (std::same_as<Element, float>) {
    return DType::float32;
  } else if constexpr (std::same_as<Element, std::int32_t>) {
    return DType::int32;
  } else if constexpr (std::same_as<Element, std::int8_t>) {
    return DType::int8;
  } else {
    static_assert(std::same_as<Element, BFloat16>);
    return DType::bfloat16;
  }
}

}  // namespace fastnn
