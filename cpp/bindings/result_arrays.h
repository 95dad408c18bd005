// Allocates the result arrays of a Program.
#pragma once

#include "bindings/arrays.h"

namespace fastnn {

// Like `numpy.empty`, but a large array reuses the buffer of the last one that was freed, unless that is much
// larger. The operating system takes as long to zero new pages as a wide dense layer takes to fill them.
py::array_t<float> allocate_result_array(const Shape& shape);

void bind_result_arrays(py::module_& module);

}  // namespace fastnn
