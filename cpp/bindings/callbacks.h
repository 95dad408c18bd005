// Lets kernels call Python functions.
#pragma once

#include "bindings/arrays.h"

namespace fastnn {

// `callback` takes the index of a function and its arguments. It must outlive the result.
Callback create_callback(const py::object& callback);

}  // namespace fastnn
