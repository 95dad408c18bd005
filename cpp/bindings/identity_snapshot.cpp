#include "bindings/identity_snapshot.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

namespace fastnn {
namespace {

// The values of `ProbeKind` in execution/read_snapshot.py.
enum class ProbeKind : std::uint8_t {
  dict_item,
  instance_attribute,
  class_attribute,
  type,
  code,
  closure_cell,
  array,
  attribute_count
};

using Items = std::span<PyObject* const>;

Items get_items(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), static_cast<std::size_t>(PySequence_Fast_GET_SIZE(sequence))};
}

std::string_view get_bytes(PyObject* bytes) {
  return {PyBytes_AS_STRING(bytes), static_cast<std::size_t>(PyBytes_GET_SIZE(bytes))};
}

// Returns the borrowed referent of a weak reference, which is null once freed, or any other object itself.
// `PyWeakref_GetRef` would double the cost of a probe.
PyObject* resolve_reference(PyObject* object) {
  if (!PyWeakref_CheckRefExact(object)) {
    return object;
  }
  PyObject* referent = reinterpret_cast<PyWeakReference*>(object)->wr_object;
  return referent == Py_None || Py_REFCNT(referent) == 0 ? nullptr : referent;
}

// NOLINTBEGIN(misc-no-recursion): the depth is the nesting of a snapshot's tuples
bool is_equivalent(PyObject* actual, PyObject* expected);

// `actual` is null for an absent value, which a snapshot stores as `NotImplemented`.
[[gnu::always_inline]] inline bool is_match(PyObject* actual, PyObject* expected) {
  if (actual == expected) {
    return true;
  }
  if (actual == nullptr) {
    return expected == Py_NotImplemented && PyErr_Occurred() == nullptr;
  }
  return resolve_reference(expected) == actual || is_equivalent(actual, expected);
}

bool has_items(PyObject* sequence, Items expected) {
  return std::ranges::equal(get_items(sequence), expected,
                            [](PyObject* left, PyObject* right) { return is_match(left, right); });
}

bool is_equivalent(PyObject* actual, PyObject* expected) {
  if (Py_TYPE(actual) != Py_TYPE(expected)) {
    return false;
  }
  if (PyTuple_CheckExact(actual)) {
    return has_items(actual, get_items(expected));
  }
  if (PyFloat_CheckExact(actual)) {  // by bits: -0.0 is not zero, and a NaN matches itself
    return std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(actual)) ==
           std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(expected));
  }
  return (PyLong_CheckExact(actual) || PyUnicode_CheckExact(actual) || PyBytes_CheckExact(actual)) &&
         PyObject_RichCompareBool(actual, expected, Py_EQ) == 1;
}
// NOLINTEND(misc-no-recursion)

bool has_dict_items(PyObject* dict, Items expected) {
  if (2 * PyDict_GET_SIZE(dict) != std::ssize(expected)) {
    return false;
  }
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  Py_ssize_t position = 0;
  for (std::size_t index = 0; index < expected.size(); index += 2) {
    if (PyDict_Next(dict, &position, &key, &value) == 0 || !is_match(key, expected[index]) ||
        !is_match(value, expected[index + 1])) {
      return false;
    }
  }
  return true;
}

// Compares the elements from `data` on, in C order, with the bytes at `expected`, which it advances.
// NOLINTNEXTLINE(misc-no-recursion): the depth is the number of axes
bool has_strided_bytes(const py::array& array, py::ssize_t axis, const char* data, const char*& expected) {
  if (axis == array.ndim()) {
    expected += array.itemsize();
    return std::memcmp(data, expected - array.itemsize(), array.itemsize()) == 0;
  }
  for (py::ssize_t index = 0; index < array.shape()[axis]; ++index) {
    if (!has_strided_bytes(array, axis + 1, data + index * array.strides()[axis], expected)) {
      return false;
    }
  }
  return true;
}

// `expected` is (dtype, address, shape, strides, `tobytes("A")` or None).
[[gnu::noinline]] bool is_array_unchanged(PyObject* target, Items expected) {
  if (!py::isinstance<py::array>(target)) {
    return false;
  }
  const auto array = py::reinterpret_borrow<py::array>(target);
  const auto has_sizes = [&](const py::ssize_t* sizes, PyObject* tuple) {
    return PyTuple_Check(tuple) &&
           std::ranges::equal(std::span(sizes, array.ndim()), get_items(tuple), {}, {}, PyLong_AsSsize_t);
  };
  if (expected.size() != 5 || array.dtype().ptr() != expected[0] ||
      array.data() != PyLong_AsVoidPtr(expected[1]) || !has_sizes(array.shape(), expected[2]) ||
      !has_sizes(array.strides(), expected[3])) {
    return false;
  }
  if (!PyBytes_Check(expected[4])) {
    return true;
  }
  const std::string_view bytes = get_bytes(expected[4]);
  const char* data = static_cast<const char*>(array.data());
  if ((array.flags() & (py::array::c_style | py::array::f_style)) != 0) {
    return bytes == std::string_view(data, array.nbytes());
  }
  const char* cursor = bytes.data();
  return std::ssize(bytes) == array.nbytes() && has_strided_bytes(array, 0, data, cursor);
}

bool has_closure_value(PyObject* function, Py_ssize_t index, PyObject* expected) {
  PyObject* closure = PyFunction_GET_CLOSURE(function);
  return closure != nullptr && index >= 0 && index < PyTuple_GET_SIZE(closure) &&
         is_match(PyCell_GET(PyTuple_GET_ITEM(closure, index)), expected);
}

bool is_probe_unchanged(PyObject* reader, PyObject* target, PyObject* key, PyObject* expected) {
  if (!PyLong_Check(reader)) {
    const auto owner = py::reinterpret_borrow<py::object>(target);  // `reader` may release the GIL
    const auto result = py::reinterpret_steal<py::object>(PyObject_CallOneArg(reader, owner.ptr()));
    return result && is_match(result.ptr(), expected);
  }
  switch (static_cast<ProbeKind>(PyUnstable_Long_CompactValue(reinterpret_cast<PyLongObject*>(reader)))) {
    case ProbeKind::dict_item:
      return PyDict_Check(target) && is_match(PyDict_GetItemWithError(target, key), expected);
    case ProbeKind::instance_attribute: {
      const auto attributes = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(target, nullptr));
      return attributes && is_match(PyDict_GetItemWithError(attributes.ptr(), key), expected);
    }
    case ProbeKind::class_attribute:  // searches the MRO through the interpreter's cache, and runs no
                                      // descriptor
      return PyType_Check(target) && PyUnicode_Check(key) &&
             is_match(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(target), key), expected);
    case ProbeKind::type:
      return is_match(reinterpret_cast<PyObject*>(Py_TYPE(target)), expected);
    case ProbeKind::code:
      return PyFunction_Check(target) && is_match(PyFunction_GET_CODE(target), expected);
    case ProbeKind::closure_cell:
      return PyFunction_Check(target) && has_closure_value(target, PyLong_AsSsize_t(key), expected);
    case ProbeKind::array:
      return PyTuple_Check(expected) && is_array_unchanged(target, get_items(expected));
    case ProbeKind::attribute_count: {
      const auto attributes = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(target, nullptr));
      return attributes && PyDict_GET_SIZE(attributes.ptr()) == PyLong_AsSsize_t(expected);
    }
  }
  return false;
}

bool is_pair_unchanged(PyObject* container, Items expected) {
  if (PyDict_Check(container) && !PyODict_Check(container)) {  // an OrderedDict stores its order elsewhere
    return has_dict_items(container, expected);
  }
  if (PyList_Check(container)) {
    return has_items(container, expected);
  }
  if (expected.size() != 3) {
    return false;
  }
  PyObject* target = resolve_reference(expected[0]);
  if (target == nullptr || is_probe_unchanged(container, target, expected[1], expected[2])) {
    return true;
  }
  if (PyErr_Occurred() != nullptr &&
      PyErr_ExceptionMatches(PyExc_Exception) == 0) {  // such as KeyboardInterrupt
    throw py::error_already_set();
  }
  PyErr_Clear();
  return false;
}

}  // namespace

bool is_unchanged(const py::tuple& snapshot) {
  const Items items = get_items(snapshot.ptr());
  for (std::size_t index = 0; index + 1 < items.size(); index += 2) {
    if (!PyTuple_Check(items[index + 1]) || !is_pair_unchanged(items[index], get_items(items[index + 1]))) {
      return false;
    }
  }
  return !items.empty();
}

}  // namespace fastnn
