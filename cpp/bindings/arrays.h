// Converts NumPy arrays to the types of the runtime, without copying.
#pragma once

#include <pybind11/numpy.h>

#include "runtime/run_request.h"

namespace fastnn {

namespace py = pybind11;

inline ArrayView create_array_view(const py::array& array) {
  const py::dtype type = array.dtype();
  return {.data = static_cast<const char*>(array.data()),
          .kind = type.kind(),
          .item_bytes = type.itemsize(),
          .swapped = type.byteorder() == '>',  // every supported CPU is little-endian
          .shape = Shape(array.shape(), array.shape() + array.ndim()),
          .strides = Shape(array.strides(), array.strides() + array.ndim())};
}

// Returns the memory of `array`, which an error calls `name`. A converted copy would lose a run's writes.
template <class Value>
std::span<Value> get_array_span(const py::array& array, std::string_view name) {
  if (!py::array_t<std::remove_const_t<Value>, py::array::c_style>::check_(array) ||
      reinterpret_cast<std::uintptr_t>(array.data()) % alignof(Value) != 0) {
    throw py::type_error(format_message("'", name, "' has an array of dtype ",
                                        std::string(py::str(array.dtype())), " with shape ",
                                        create_array_view(array).shape, " and strides ",
                                        create_array_view(array).strides, ", expected aligned, C-contiguous ",
                                        std::string(py::str(py::dtype::of<std::remove_const_t<Value>>()))));
  }
  const auto size = static_cast<std::size_t>(array.size());
  if constexpr (std::is_const_v<Value>) {
    return {static_cast<Value*>(array.data()), size};
  } else {
    return {static_cast<Value*>(py::array(array).mutable_data()), size};
  }
}

// Like `get_array_span`, for any `DType`. NumPy holds bfloat16 as uint16.
inline TypedSpan get_typed_span(const py::array& array, std::string_view name) {
  const auto create_span = [&]<class Element>(Element, DType dtype) {
    return TypedSpan{get_array_span<Element>(array, name).data(), array.size(), dtype};
  };
  switch (array.dtype().num()) {
    case py::dtype::num_of<std::int32_t>():
      return create_span(std::int32_t{}, DType::int32);
    case py::dtype::num_of<std::int8_t>():
      return create_span(std::int8_t{}, DType::int8);
    case py::dtype::num_of<std::uint16_t>():
      return create_span(std::uint16_t{}, DType::bfloat16);
    default:
      return create_span(float{}, DType::float32);
  }
}

}  // namespace fastnn
