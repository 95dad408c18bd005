// Uninitialized, cache-line-aligned float buffers, and the memory limit of the process.
#pragma once

#include <cstdlib>
#include <memory>
#include <string>

#include "base/index.h"

namespace fastnn {

constexpr Index cache_line_floats = 16;

// Rounds `float_count` up to an odd number of cache lines, which spreads rows over the cache's sets.
constexpr Index round_up_to_odd_cache_lines(Index float_count) {
  return (ceil_div(float_count, cache_line_floats) / 2 * 2 + 1) * cache_line_floats;
}

// The operating system may overcommit, and kill the process when the pages are touched. So no allocation may
// exceed the physical memory, or a lower limit that `limit_memory` sets.
void limit_memory(Index byte_count);
Index get_memory_limit();

struct OutOfMemory : std::bad_alloc {
  explicit OutOfMemory(const std::string& text) : message(text) {}
  const char* what() const noexcept override { return message.what(); }

  std::runtime_error message;  // copies without throwing
};

// Throws OutOfMemory, with `purpose` as the subject of its message, if `float_count` floats exceed the limit.
void require_memory(Index float_count, const std::string& purpose);

class Buffer {
 public:
  // A large buffer is padded to a multiple of the huge page size. With `limited`, which is for buffers that
  // exist in large numbers, it is not if that adds more than a third.
  enum class Padding : std::uint8_t { unlimited, limited };

  // Ensures a capacity of `float_count`. Growing the buffer discards its contents.
  void reserve(Index float_count, Padding padding = Padding::unlimited);
  float* data() const { return data_.get(); }
  Index capacity() const { return data_ ? capacity_ : 0; }

 private:
  struct Deleter {
    void operator()(float* data) const { std::free(data); }
  };

  std::unique_ptr<float, Deleter> data_;
  Index capacity_ = 0;
};

}  // namespace fastnn
