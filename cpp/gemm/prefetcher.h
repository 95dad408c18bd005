// Prefetches a kernel's next operands into L2, a few cache lines at each step of a GEMM.
//
// Issuing all prefetches at once would stall the core as long as the loads would. Interleaved with the GEMM,
// they overlap its arithmetic.
#pragma once

#include <array>
#include <type_traits>

#include "base/buffer.h"

namespace fastnn::FASTNN_ISA {

// Also acquires exclusive ownership of the cache line, which a store would otherwise wait for.
inline void prefetch_for_write(const float* line) {
#ifdef __AVX2__
  asm volatile("prefetchw (%0)" : : "r"(line));  // the builtin needs a flag that AVX2 does not imply
#else
  __builtin_prefetch(line, 1, 2);
#endif
}

class Prefetcher {
 public:
  // The prefetches are distributed over about `step_count` calls of `advance`.
  explicit Prefetcher(Index step_count) : step_count_(std::max<Index>(step_count, 1)) {}

  // Ignores a null `data`. A non-const region is prefetched for writing.
  template <class Value>
  void add_region(Value* data, Index row_size, Index row_count = 1, Index row_stride = 0) {
    if (data != nullptr && region_count_ < std::ssize(regions_)) {
      regions_[region_count_++] = {data, row_size, row_count, row_stride, !std::is_const_v<Value>};
      line_count_ += row_count * ceil_div(row_size, cache_line_floats);
      lines_per_step_ = std::min(ceil_div(line_count_, step_count_), max_lines_per_step);
    }
  }

  bool has_regions() const { return region_count_ > 0; }

  __attribute__((always_inline)) void advance() {
    for (Index remaining_lines = lines_per_step_; remaining_lines > 0 && region_index_ < region_count_;) {
      Region& region = regions_[region_index_];
      Index column = column_;
      for (; remaining_lines > 0 && column < region.row_size;
           --remaining_lines, column += cache_line_floats) {
        region.is_written ? prefetch_for_write(region.data + column)
                          : __builtin_prefetch(region.data + column, 0, 2);
      }
      column_ = column < region.row_size ? column : 0;
      if (column_ == 0) {
        region.data += region.row_stride;
        region_index_ += --region.row_count > 0 ? 0 : 1;
      }
    }
  }

 private:
  // Approximately the number of cache misses that a core can have outstanding.
  static constexpr Index max_lines_per_step = 24;

  struct Region {
    const float* data;
    Index row_size;
    Index row_count;
    Index row_stride;
    bool is_written;
  };

  std::array<Region, 4> regions_;
  Index step_count_;
  Index region_count_ = 0;
  Index line_count_ = 0;
  Index lines_per_step_ = 0;
  Index region_index_ = 0;
  Index column_ = 0;
};

}  // namespace fastnn::FASTNN_ISA
