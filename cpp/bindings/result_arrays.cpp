#include "bindings/result_arrays.h"

#include <pybind11/stl.h>
#include <sys/mman.h>

#include "base/buffer.h"

namespace fastnn {
namespace {

// Below 32 MB, malloc reuses freed memory itself.
constexpr Index min_pooled_size = Index{8} << 20;

std::atomic<Buffer*> spare_buffer{nullptr};

// The base object of a result array. Returns its buffer to the pool when the array is freed.
struct PooledBuffer {
  std::unique_ptr<Buffer> buffer;

  explicit PooledBuffer(std::unique_ptr<Buffer> acquired_buffer) : buffer(std::move(acquired_buffer)) {}
  PooledBuffer(const PooledBuffer&) = delete;
  PooledBuffer& operator=(const PooledBuffer&) = delete;
  ~PooledBuffer() {
    // Lets the operating system reclaim the pages under memory pressure.
    madvise(buffer->data(), buffer->capacity() * sizeof(float), MADV_FREE);
    delete spare_buffer.exchange(buffer.release());
  }
};

}  // namespace

py::array_t<float> allocate_result_array(const Shape& shape) {
  const Index size = count_elements(shape);
  if (size < min_pooled_size) {
    return py::array_t<float>(shape);
  }
  std::unique_ptr<Buffer> buffer(spare_buffer.exchange(nullptr));
  if (!buffer || buffer->capacity() > size + size / 4) {
    buffer = std::make_unique<Buffer>();
  }
  require_memory(size, "the result");
  buffer->reserve(size);
  const float* data = buffer->data();
  return py::array_t<float>(shape, data, py::cast(std::make_unique<PooledBuffer>(std::move(buffer))));
}

void bind_result_arrays(py::module_& module) {
  py::class_<PooledBuffer>(module, "_PooledBuffer", py::buffer_protocol())
      .def_buffer([](const PooledBuffer& owner) {
        return py::buffer_info(owner.buffer->data(), owner.buffer->capacity());
      });
  module.def("allocate_result_array", &allocate_result_array);
}

}  // namespace fastnn
