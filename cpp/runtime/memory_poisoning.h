// In a build with AddressSanitizer, restricts a kernel to the memory that it has requested.
//
// The rest of the workspace is poisoned while the kernel runs, so an overrun into an adjacent tensor is
// reported. Its scratch memory and new outputs hold NaN, so a read of uninitialized memory affects the
// result.
#pragma once

#include <cstring>
#include <limits>

#include "base/buffer.h"
#include "core/kernel.h"

#ifdef FASTNN_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

namespace fastnn {

#ifdef FASTNN_SANITIZE
constexpr bool is_sanitized = true;

inline void poison_buffer(const Buffer& buffer) {
  __asan_poison_memory_region(buffer.data(), buffer.capacity() * sizeof(float));
}

inline void unpoison_range(const void* data, Index float_count) {
  __asan_unpoison_memory_region(data, float_count * sizeof(float));
}
#else
constexpr bool is_sanitized = false;

inline void poison_buffer(const Buffer& /*buffer*/) {}
inline void unpoison_range(const void* /*data*/, Index /*float_count*/) {}
#endif

// The floats between any two slots, and after each thread's scratch memory.
constexpr Index redzone_size = is_sanitized ? 4 * cache_line_floats : 0;

// As an int32, the NaN is an index that is out of any range.
inline void unpoison_and_fill_nan(float* data, Index float_count) {
  unpoison_range(data, float_count);
  std::fill_n(data, float_count, std::numeric_limits<float>::quiet_NaN());
}

inline void unpoison_and_fill_nan(const Tensor& tensor) {
  unpoison_range(tensor.data, tensor.buffer_size());
  if (get_item_bytes(tensor.dtype) == sizeof(float)) {
    unpoison_and_fill_nan(static_cast<float*>(tensor.data), tensor.size);
  } else {
    std::memset(tensor.data, 0xFF, tensor.byte_count());
  }
}

}  // namespace fastnn
