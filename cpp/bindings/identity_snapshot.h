// Detects changes to the Python objects that a trace has read.
#pragma once

#include <pybind11/pybind11.h>

namespace fastnn {

namespace py = pybind11;

// Returns whether `snapshot`, a flat tuple of pairs, is not empty and every pair still holds. A pair is
//   (list, items) or (dict, keys and values in turn): the complete contents, in order;
//   (kind, (target, key, expected)): one location of `target`, where `kind` is a `ProbeKind`;
//   (function, (target, None, expected)): the result of `function(target)`.
// Objects are compared by identity; tuples by their items; and int, float, str and bytes by value. A weak
// reference stands for its referent, and a pair whose target has been freed holds.
bool is_unchanged(const py::tuple& snapshot);

}  // namespace fastnn
