#include "bindings/callbacks.h"

#include <pybind11/stl.h>

#include "base/denormals.h"

namespace fastnn {
namespace {

// Passes copies of `inputs`, so that user code cannot retain a view of the arena.
void call_with_copies(const py::object& callback, Index function_index, const Tensors& inputs,
                      const Tensors& outputs) {
  const DenormalGuard denormal_guard(DenormalGuard::preserve);
  const py::gil_scoped_acquire acquired_gil;
  std::map<std::string, py::array> input_arrays;
  std::map<std::string, Shape> output_shapes;
  for (const auto& [name, tensor] : inputs) {
    input_arrays[name] = py::array_t<float>(tensor->shape, In(tensor).data());
  }
  for (const auto& [name, tensor] : outputs) {
    output_shapes[name] = tensor->shape;
  }
  const auto results =
      callback(function_index, input_arrays, output_shapes).cast<std::map<std::string, py::array>>();
  for (const auto& [name, tensor] : outputs) {
    const std::span<const float> values = get_array_span<const float>(results.at(name), name);
    require(std::ssize(values) == tensor->size, "the callback's output '", name, "' has ", values.size(),
            " elements, expected ", tensor->size);
    std::ranges::copy(values, Out(tensor).data());
  }
}

// Passes a writable view of `values`. Only for fastnn's internal functions, which do not retain it.
void call_with_view(const py::object& callback, Index function_index, std::span<float> values) {
  const DenormalGuard denormal_guard(DenormalGuard::preserve);
  const py::gil_scoped_acquire acquired_gil;
  const auto view = py::memoryview::from_memory(values.data(), static_cast<py::ssize_t>(values.size_bytes()));
  callback(function_index, view);
  view.attr("release")();
}

}  // namespace

Callback create_callback(const py::object& callback) {
  return {std::bind_front(call_with_copies, std::cref(callback)),
          std::bind_front(call_with_view, std::cref(callback))};
}

}  // namespace fastnn
